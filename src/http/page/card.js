// Renders the card of one GPU.

const MARKER_NAMES = /** @type {const} */ (["current", "applied", "original", "target"]);
const MIN_DISPLAYED_UNOWNED_BYTES = BYTES_PER_MIB;

/** @param {Partial<SettingStatus> & {current: OptionalNumber}} setting @param {SettingKind} settingKind */
function renderScale(setting, { unit, divisor }) {
  const { min, max, applied, target, drift } = setting;
  // Idle and boost clocks can be outside the supported range, so the axis extends to include every marker.
  const axisValues = [min ?? 0, max, ...MARKER_NAMES.map((name) => setting[name])].filter((value) => value != null);
  const axisMax = Math.max(...axisValues);
  const axisMin = axisValues.every((value) => value === axisMax) ? 0 : Math.min(...axisValues);
  /** @param {number} value */
  const formatPosition = (value) => `${((100 * (value - axisMin)) / (axisMax - axisMin || 1)).toFixed(2)}%`;
  /** @param {string} className @param {OptionalNumber} firstBound @param {OptionalNumber} secondBound */
  const renderRange = (className, firstBound, secondBound) => {
    if (firstBound == null || secondBound == null) return null;
    const startPosition = formatPosition(Math.min(firstBound, secondBound));
    const endPosition = formatPosition(Math.max(firstBound, secondBound));
    const style = `--start-position:${startPosition};--end-position:${endPosition}`;
    return createElement("i", { class: className, style });
  };
  const markers = MARKER_NAMES.map((name) => {
    const value = setting[name];
    return (
      value != null && createElement("i", { class: `marker ${name}`, style: `--position:${formatPosition(value)}` })
    );
  });
  const label =
    max == null
      ? "Supported range not reported"
      : `Supported ${formatQuantity(min, " to", divisor) ?? "up to"} ${formatInteger(max, divisor)} ${unit}`;
  return createElement(
    "div",
    { class: "scale", role: "img", "aria-label": label, title: label },
    createElement("small", {}, formatInteger(min, divisor)),
    createElement(
      "div",
      { class: "axis" },
      renderRange("supported-range", min ?? axisMin, max),
      drift && renderRange("drift-range", applied, target),
      ...markers,
    ),
    createElement("small", {}, formatInteger(max, divisor)),
  );
}

/** @param {Gpu} gpu @param {SettingKind} settingKind */
function renderSetting(gpu, settingKind) {
  const { key, rowHeader, divisor } = settingKind;
  const isPowerLimit = key === "power_limit";
  const current = isPowerLimit
    ? getMetricValue(gpu, "gpu_power_limit_watts")
    : getMetricValue(gpu, "gpu_clock_current_hertz", { clock: key });
  const setting = { ...gpu.clocks?.settings[key], current };
  const distinctValues = new Set(MARKER_NAMES.map((name) => setting[name]).filter((value) => value != null));
  // The power limit is rendered only if at least two of its values differ.
  if (distinctValues.size < (isPowerLimit ? 2 : 1)) return null;
  /** @type {Record<string, string>} */
  const cellClasses = {
    current: "current-value",
    applied: setting.drift && !setting.held ? "warning" : "",
  };
  const headerCell = createElement("th", { scope: "row" }, rowHeader, isPowerLimit && createElement("small", {}, " W"));
  const valueCells = MARKER_NAMES.map((name) =>
    createElement("td", { class: cellClasses[name] ?? "" }, formatInteger(setting[name], divisor)),
  );
  const scaleCell = createElement("td", { colspan: String(1 + valueCells.length) }, renderScale(setting, settingKind));
  return createElement(
    "tbody",
    { "data-setting": key },
    createElement("tr", {}, headerCell, ...valueCells),
    createElement("tr", {}, scaleCell),
  );
}

/** @param {Gpu} gpu */
function renderSettingsTable(gpu) {
  const tableBodies = SETTING_KINDS.map((settingKind) => renderSetting(gpu, settingKind));
  const headerCells = MARKER_NAMES.map((name) =>
    createElement("th", { scope: "col" }, createElement("i", { class: `marker ${name}` }), capitalizeText(name)),
  );
  const headerRow = createElement("tr", {}, createElement("td", {}, "MHz"), ...headerCells);
  return tableBodies.some(Boolean) && createElement("table", {}, createElement("thead", {}, headerRow), ...tableBodies);
}

/** @param {Gpu} gpu */
function renderStats(gpu) {
  /**
   * @param {string} label @param {string | null} value
   * @param {string} secondaryLabel @param {string | null} secondaryValue
   */
  const renderStat = (label, value, secondaryLabel, secondaryValue) => {
    const secondaryElement = createElement("small", {}, secondaryValue && `${secondaryLabel} ${secondaryValue}`);
    return createElement(
      "div",
      {},
      createElement("dt", {}, label),
      createElement("dd", {}, value ?? MISSING_VALUE_TEXT, secondaryElement),
    );
  };
  /** @param {string} sensor */
  const formatTemperature = (sensor) =>
    formatQuantity(getMetricValue(gpu, "gpu_temperature_celsius", { sensor }), " °C");
  /** @param {string} metric */
  const formatPower = (metric) => formatQuantity(getMetricValue(gpu, metric), " W");
  /** @param {string} metric */
  const formatMemory = (metric) => formatBytes(getMetricValue(gpu, metric));
  /** @param {string} metric */
  const formatRatio = (metric) => formatPercent(getMetricValue(gpu, metric));
  const powerText = formatPower("gpu_power_watts") ?? formatPower("gpu_power_instant_watts");
  // The hotspot sensor is the fallback, because some AMD GPUs have no edge sensor.
  const hotspotText = !formatTemperature("gpu") && formatTemperature("hotspot");
  const temperatureText = hotspotText || formatTemperature("gpu");
  return createElement(
    "dl",
    { class: "stats" },
    renderStat("Utilisation", formatRatio("gpu_utilization_ratio"), "mem", formatRatio("gpu_memory_utilization_ratio")),
    renderStat("Memory", formatMemory("gpu_memory_used_bytes"), "of", formatMemory("gpu_memory_total_bytes")),
    renderStat("Power", powerText, "of", formatPower("gpu_power_limit_watts")),
    renderStat(hotspotText ? "Hotspot" : "Temp", temperatureText, "mem", formatTemperature("memory")),
  );
}

/**
 * Renders each MIG instance followed by its workloads, then the workloads without a MIG instance.
 * @param {Gpu} gpu @param {number} nowSeconds
 */
function renderWorkloads(gpu, nowSeconds) {
  /** @param {string} className @param {string} label @param {string | null} usageText @param {string[]} podLabels */
  const renderRow = (className, label, usageText, podLabels = []) =>
    createElement(
      "li",
      { class: className },
      createElement("span", {}, label),
      createElement("small", {}, usageText),
      podLabels.length > 0 && createElement("small", { class: "pod-labels" }, joinNonEmpty(podLabels)),
    );
  /** @param {Allocation} allocation @param {{isInMigInstance: boolean}} options */
  const renderWorkload = (allocation, { isInMigInstance }) => {
    const { namespace, pod, container, job_id, memory_bytes } = allocation;
    // This metric covers the entire GPU, so it cannot be attributed to one MIG instance.
    const utilization = isInMigInstance
      ? null
      : getMetricValue(gpu, "gpu_workload_utilization_ratio", { namespace, pod, container, job_id });
    // The service keeps the last process list of a GPU that is down, so the workload may have ended.
    const usageText =
      gpu.health === "down" ? "last known" : joinNonEmpty([formatPercent(utilization), formatBytes(memory_bytes)]);
    const className = isInMigInstance ? "mig-workload" : "";
    return renderRow(className, formatOwner(allocation), usageText, formatPodLabels(allocation));
  };
  // Several MIG devices can share one GPU instance and its memory.
  const devicesByInstanceId = Map.groupBy(gpu.mig, ({ id }) => id);
  const rows = [...devicesByInstanceId].flatMap(([instanceId, devices]) => {
    const labels = { mig_instance: String(instanceId) };
    const usedText = formatBytes(getMetricValue(gpu, "gpu_mig_memory_used_bytes", labels));
    const totalText = formatBytes(getMetricValue(gpu, "gpu_mig_memory_total_bytes", labels));
    const usageText = joinNonEmpty([usedText ?? (totalText && MISSING_VALUE_TEXT), totalText], " of ");
    return [
      renderRow(
        "mig-instance",
        joinNonEmpty([`MIG ${instanceId}`, ...devices.map(({ profile }) => profile)]),
        usageText,
      ),
      ...gpu.allocations
        .filter(({ mig_instance }) => mig_instance === instanceId)
        .map((allocation) => renderWorkload(allocation, { isInMigInstance: true })),
    ];
  });
  for (const allocation of gpu.allocations) {
    const isInMigInstance = gpu.mig.some(({ id }) => id === allocation.mig_instance);
    if (!isInMigInstance) rows.push(renderWorkload(allocation, { isInMigInstance }));
  }
  const processCount = getMetricValue(gpu, "gpu_processes");
  if (processCount && !gpu.allocations.length) {
    rows.push(renderRow("", processCount === 1 ? "1 process" : `${processCount} processes`, null));
  }
  const unownedBytes = gpu.unowned_memory_bytes ?? 0;
  if (gpu.health === "up" && unownedBytes >= MIN_DISPLAYED_UNOWNED_BYTES) {
    rows.push(renderRow("unowned-memory", "Belongs to no workload", formatBytes(unownedBytes)));
  }
  const staleAge = formatStaleAge(gpu, "workloads", nowSeconds);
  const ageRow = staleAge && createElement("li", {}, createElement("em", {}, `Workloads last read ${staleAge}`));
  return rows.length > 0 && createElement("ul", { class: "workloads", "aria-label": "Workloads" }, ...rows, ageRow);
}

/** @param {Gpu} gpu @param {number} nowSeconds */
function renderDetails({ uuid, pci_bus_id, driver_version, clocks }, nowSeconds) {
  const lastDriftSeconds = clocks?.last_drift_unix_seconds;
  const rows = Object.entries({
    UUID: uuid,
    PCI: pci_bus_id,
    Driver: driver_version,
    Policy: clocks?.resolved.join("; "),
    Writes: clocks && `${clocks.writes_ok} made, ${clocks.writes_failed} failed`,
    "Last drift": lastDriftSeconds != null && formatAge(nowSeconds - lastDriftSeconds),
  }).flatMap(([label, value]) => (value ? [createElement("dt", {}, label), createElement("dd", {}, value)] : []));
  return createElement("details", {}, createElement("summary", {}, "Details"), createElement("dl", {}, ...rows));
}

/** @param {Gpu} gpu */
const getCardId = (gpu) => `gpu-${gpu.uuid.replace(/^GPU-/, "")}`;
/** @param {GpuCard} card */
const renderCardLink = ({ gpu, label }) =>
  createElement("a", { href: `#${encodeURIComponent(getCardId(gpu))}` }, label);
/** @param {StateLabel} label */
const renderBadge = ({ severity, title }) => createElement("span", { class: `badge ${severity}` }, title);

/** @param {GpuCard} card @param {PageState} state @param {boolean} isLinkTarget */
function renderCard(card, state, isLinkTarget) {
  const { nowSeconds } = state;
  const { gpu, notices, events, incidentSummary } = card;
  const isUp = gpu.health === "up";
  const severityClasses =
    notices.find(isWarningOrError)?.severity ?? (incidentSummary ? "warning recent-incident" : "info");
  const availabilityBadge = !isUp && renderBadge({ severity: "info", title: capitalizeText(gpu.health) });
  const badges = createElement(
    "span",
    { class: "badges" },
    gpu.simulated && renderBadge({ severity: "info", title: "Simulated" }),
    availabilityBadge || (gpu.clocks && renderBadge(getEnforcementLabel(gpu.clocks))),
    renderBadge(getHealthLabel(gpu.verdict.state)),
  );
  const heading = createElement(
    "div",
    { class: "card-heading" },
    createElement("h2", {}, renderCardLink(card)),
    gpu.stalled && createElement("span", { class: "badge stalled" }, "Stalled"),
    badges,
  );
  const staleClass = hasNotice(card, STALE_READINGS_TITLE) && "stale-readings";
  const className = joinNonEmpty(["panel", severityClasses, staleClass, isLinkTarget && "link-target"], " ");
  return createElement(
    "article",
    { id: getCardId(gpu), class: className },
    createElement("header", {}, heading, createElement("small", {}, gpu.name)),
    renderSettingsTable(gpu),
    isUp && renderStats(gpu),
    renderSparklines(card, state),
    renderNoticeList(notices),
    renderWorkloads(gpu, nowSeconds),
    renderEventList(`events-${getCardId(gpu)}`, events, incidentSummary, state),
    renderDetails(gpu, nowSeconds),
  );
}
