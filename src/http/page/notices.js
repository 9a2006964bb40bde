// Derives a GPU's notices from its current status.

/** @type {Record<string, StateLabel>} */
const ENFORCEMENT_LABELS = {
  off: { severity: "info", title: "Not enforced" },
  in_policy: { severity: "ok", title: "In policy" },
  drifted: { severity: "warning", title: "Drifted" },
  held: { severity: "info", title: "Held" },
  contested: { severity: "error", title: "Contested" },
  failed: { severity: "error", title: "Enforcement failed" },
  unsupported: { severity: "info", title: "Not enforceable" },
};
/** Labels of the health states, which only the service computes. @type {Record<string, StateLabel>} */
const HEALTH_LABELS = {
  ok: { severity: "ok", title: "Healthy" },
  degraded: { severity: "warning", title: "Degraded" },
  unknown: { severity: "info", title: "Health unknown" },
  failed: { severity: "error", title: "Failed" },
};
/** @type {Record<string, string>} */
const THROTTLE_REASON_DESCRIPTIONS = {
  sw_power_cap: "power limit",
  sw_thermal: "heat",
  hw_thermal: "hardware heat limit",
  hw_slowdown: "hardware slowdown",
  hw_power_brake: "power brake",
};
/** The reasons that `hw_slowdown` summarizes. */
const HARDWARE_THROTTLE_REASONS = ["hw_thermal", "hw_power_brake"];
/** Spellings of the acronyms in fault names. @type {Record<string, string>} */
const ACRONYM_SPELLINGS = { pcie: "PCIe", sram: "SRAM", inforom: "InfoROM" };
/** @type {Record<string, string>} */
const DRIFT_CAUSE_DESCRIPTIONS = { lock_lost: "has lost its lock", foreign_lock: "has a foreign lock" };
/** @type {Record<string, string>} */
const APPLIED_SOURCE_DESCRIPTIONS = { written: "as written, not read back", range: "the driver's reported ceiling" };
/** @type {Record<string, string>} */
const HOLD_SCOPE_DESCRIPTIONS = { all: "every setting", clocks: "the clocks", power: "the power limit" };
const BELOW_DEFAULT_TITLE = "Below default";
const STALLED_TITLE = "Stalled workload";
const STALE_READINGS_TITLE = "Readings are late";
/** @type {Record<Severity, number>} */
const SEVERITY_RANKS = { error: 2, warning: 1, ok: 0, info: 0 };

/** @param {Notice} notice */
const isWarningOrError = ({ severity }) => severity === "warning" || severity === "error";
/** @param {GpuCard} card @param {string} title */
const hasNotice = ({ notices }, title) => notices.some((notice) => notice.title === title);
/** Orders notices by descending severity. @param {Notice} left @param {Notice} right */
const compareSeverity = (left, right) => SEVERITY_RANKS[right.severity] - SEVERITY_RANKS[left.severity];
/** @param {EnforcementStatus} enforcement @returns {StateLabel} */
const getEnforcementLabel = ({ state }) =>
  ENFORCEMENT_LABELS[state] ?? { severity: "info", title: replaceUnderscores(state) };
/** @param {string} state A health state or a fault severity. @returns {StateLabel} */
const getHealthLabel = (state) => HEALTH_LABELS[state] ?? { severity: "warning", title: replaceUnderscores(state) };
/** @param {string} faultName */
const formatFaultName = (faultName) =>
  capitalizeText(replaceUnderscores(faultName).replace(/\w+/g, (word) => ACRONYM_SPELLINGS[word] ?? word));

/** Returns the active clock event reasons, without those that limit nothing or repeat another. @param {Gpu} gpu */
function listClockLimits(gpu) {
  const reasons = getActiveLabelValues(gpu, "gpu_clock_event_active", "reason");
  const isIdle = reasons.includes("idle") || getMetricValue(gpu, "gpu_utilization_ratio") === 0;
  const hasSpecificReason = reasons.some((reason) => HARDWARE_THROTTLE_REASONS.includes(reason));
  return reasons.filter((reason) => {
    if (reason === "hw_slowdown" && hasSpecificReason) return false;
    // Some GPUs report throttling while idle, without any slowdown. Only a hardware reason can then be a fault.
    const canBeFault = reason.startsWith("hw_") && gpu.verdict.state !== "ok";
    return !(isIdle && reason in THROTTLE_REASON_DESCRIPTIONS) || canBeFault;
  });
}

/** @param {EnforcementStatus} enforcement @param {SettingKind} settingKind @returns {Generator<Notice>} */
function* generateSettingNotices(enforcement, { key, title, unit, divisor }) {
  const setting = enforcement.settings[key];
  const { drift, held: isHeld, applied, target, source } = setting;
  const severity = isHeld ? "info" : "warning";
  const appliedText = `set to ${formatInteger(applied, divisor)} ${unit}`;
  const isCapped = key === "power_limit" && formatInteger(applied) === formatInteger(enforcement.cap_watts);
  const isSetByPolicy = !drift && (setting.target_is_from_rule || isCapped);
  const isBelowDefault = applied != null && setting.default != null && applied < setting.default;
  if (isBelowDefault && !isSetByPolicy && (isHeld || !drift)) {
    const reason = isHeld ? "under a hold" : "and no rule asks for that";
    const detail = `${title} ${appliedText}, not ${formatInteger(setting.default, divisor)}, ${reason}`;
    yield { severity, title: BELOW_DEFAULT_TITLE, detail };
  } else if (drift) {
    const cause = DRIFT_CAUSE_DESCRIPTIONS[drift] ?? `${appliedText}, not ${formatInteger(target, divisor)}`;
    yield { severity, title: isHeld ? "Off target" : "Drifted", detail: `${title} ${cause}` };
  }
  const sourceDescription = source && APPLIED_SOURCE_DESCRIPTIONS[source];
  if (sourceDescription) yield { severity: "info", title: `Applied ${title}`, detail: sourceDescription };
}

/** @param {EnforcementStatus} enforcement @param {number} nowSeconds @returns {Generator<Notice>} */
function* generateEnforcementNotices(enforcement, nowSeconds) {
  const { reason, refused: validationErrors, cap_watts: capWatts, cap_end_unix_seconds: capEndSeconds } = enforcement;
  const label = getEnforcementLabel(enforcement);
  if ((reason && !validationErrors.includes(reason)) || label.severity === "error") yield { ...label, detail: reason };
  for (const detail of validationErrors) yield { severity: "warning", title: "Rule refused", detail };
  for (const { owner, scope } of enforcement.holds) {
    const detail = `on ${HOLD_SCOPE_DESCRIPTIONS[scope] ?? scope}, ${owner.trim() ? `by ${owner}` : "with no owner"}`;
    yield { severity: "info", title: "Hold", detail };
  }
  if (capWatts != null) {
    const expiryText = capEndSeconds != null && `ends in ${formatDuration(capEndSeconds - nowSeconds)}`;
    const detail = joinNonEmpty([formatQuantity(capWatts, " W"), expiryText], ", ");
    yield { severity: "info", title: "Power cap", detail };
  }
  for (const settingKind of SETTING_KINDS) yield* generateSettingNotices(enforcement, settingKind);
  for (const write of enforcement.planned_writes)
    yield { severity: "info", title: "Dry run", detail: `would ${write}` };
}

/** @param {Gpu} gpu @param {NodeStatus} status @param {number} nowSeconds @returns {Generator<Notice>} */
function* generateGpuNotices(gpu, status, nowSeconds) {
  const { faults, unread: unavailableReason } = gpu.verdict;
  for (const { fault, severity, meaning, detail, advice, since_unix_seconds: startSeconds } of faults) {
    const context = joinNonEmpty(
      [detail, startSeconds != null && `began ${formatAge(nowSeconds - startSeconds)}`],
      "; ",
    );
    yield {
      severity: getHealthLabel(severity).severity,
      title: formatFaultName(fault),
      detail: joinNonEmpty([meaning, context && `(${context})`], " "),
      recommendedAction: advice,
    };
  }
  if (unavailableReason != null) {
    const isExpected = status.detached || !status.ready || gpu.health === "asleep";
    yield { severity: isExpected ? "info" : "warning", title: "Not read", detail: unavailableReason };
  }
  const activityAge = formatStaleAge(gpu, "activity", nowSeconds);
  if (activityAge) yield { severity: "info", title: STALE_READINGS_TITLE, detail: `last read ${activityAge}` };
  if (gpu.stalled) {
    const profilingAge = formatStaleAge(gpu, "profiling", nowSeconds);
    const kernelText = profilingAge ? `${profilingAge}, a kernel was running` : "a kernel is running";
    const detail = `${kernelText} with no memory, arithmetic or transfer activity. This is not a fault of the GPU.`;
    yield { severity: "info", title: STALLED_TITLE, detail };
  }
  if (gpu.clocks) yield* generateEnforcementNotices(gpu.clocks, nowSeconds);

  for (const { fault } of gpu.verdict.ignored_faults) {
    yield { severity: "info", title: "Ignored by an override", detail: formatFaultName(fault) };
  }
  const throttleReasons = listClockLimits(gpu).map(
    (reason) => THROTTLE_REASON_DESCRIPTIONS[reason] ?? replaceUnderscores(reason),
  );
  if (throttleReasons.length) yield { severity: "info", title: "Clock limit", detail: throttleReasons.join(", ") };
  for (const { xid, count, last_unix_seconds } of gpu.xids) {
    const detail = joinNonEmpty([count > 1 && `${count} times`, formatAge(nowSeconds - last_unix_seconds)], ", ");
    yield { severity: "info", title: `XID ${xid}`, detail };
  }
}
