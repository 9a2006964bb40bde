// A simulated fleet of nodes with eight GPUs each. It is healthy in one hour of its history and faulty in the
// last hour. Every value is a function of time, so that each run renders the same data.
import { pipeline } from "node:stream/promises";
import { SCRAPE_INTERVAL_SECONDS } from "./constants.ts";

type Labels = Record<string, string | number>;
/** Returns the value at `minute`, which is 0 at the end of the history, or undefined if there is no sample. */
type Signal = (minute: number) => number | undefined;
type Series = { name: string; labels: Labels; signal: Signal };

const FIRST_MINUTE = -140;
/** The first and last minute of each time range. */
export const TIME_RANGES = { empty: [-300, -240], healthy: [-135, -75], faulty: [-60, 0] } as const;
export const NODES = {
  /** GPU 3 has failed, as has its diagnosis, and GPU 5 overheats. */
  failing: "h100-r12-n01.dc1.example.com:9400",
  /** The canary. GPU 2 is corrected twice, GPU 6 is contested, and GPU 7 has a rule and a power cap. */
  enforcing: "h100-r12-n02.dc1.example.com:9400",
  /** Runs two Slurm jobs. GPU 1 is a straggler, GPU 4 is idle, GPUs 5 to 7 stall, and GPU 7 cannot be read. */
  slurm: "h100-r12-n03.dc1.example.com:9400",
  /** Joins the fleet between the two time ranges. It has never had a driver, and so has no GPU series. */
  driverless: "h100-r14-n07.dc1.example.com:9400",
  /** Has been powered off since before the faulty time range. */
  poweredOff: "ip-10-120-33-187.us-west-2.compute.internal",
  healthy: "h100-r14-n08.dc1.example.com:9400",
} as const;
export const DRIVER_ERROR = "cannot initialize NVML: driver/library version mismatch";
export const CONTESTED_REASON = "corrected 5 times in 10m";
const OUTAGE_MINUTE = -70;
const GPU_COUNT = 8;
const MAX_SM_HERTZ = 1980e6;
const MEMORY_HERTZ = 2619e6;
const MAX_POWER_WATTS = 700;

/** Returns a counter whose rate per second is `rateSignal`. */
function integrateRate(rateSignal: Signal): Signal {
  let total = 0;
  return (minute) => {
    total += (rateSignal(minute) ?? 0) * SCRAPE_INTERVAL_SECONDS;
    return total;
  };
}

function buildGpuSeries(node: keyof typeof NODES, nodeIndex: number, gpu: number): Series[] {
  const seriesList: Series[] = [];
  const uuid = `GPU-5f0c91a${nodeIndex}-7be2-4d13-a6c8-93e1d04b27f${gpu}`;
  /** Returns whether this is GPU `faultyGpu` of `faultyNode`, at or after `startMinute`. */
  const buildCondition = (faultyNode: typeof node, faultyGpu: number, startMinute: number) => (minute: number) =>
    node === faultyNode && gpu === faultyGpu && minute >= startMinute;
  const isFailed = buildCondition("failing", 3, -18);
  const isHot = buildCondition("failing", 5, -40);
  const isContested = buildCondition("enforcing", 6, -12);
  const isCapped = buildCondition("enforcing", 7, -50);
  const isStraggler = buildCondition("slurm", 1, -30);
  const isIdle = buildCondition("slurm", 4, -55);
  const isUnreadable = buildCondition("slurm", 7, -8);
  const isStalled = (minute: number): boolean => node === "slurm" && gpu > 4 && minute >= -10;
  const isAllocated = !(node === "healthy" && gpu >= 4);

  const addSeries = (name: string, signal: Signal | number, labels: Labels = {}): void => {
    seriesList.push({
      name,
      labels: { gpu, uuid, ...labels },
      signal: typeof signal === "number" ? () => signal : signal,
    });
  };
  const addReading = (name: string, signal: Signal | number, labels?: Labels): void => {
    const getValue = typeof signal === "number" ? () => signal : signal;
    addSeries(name, (minute) => (isUnreadable(minute) ? undefined : getValue(minute)), labels);
  };
  const addInfo = (name: string, isPresent: (minute: number) => boolean, labels: Labels): void =>
    addSeries(name, (minute) => (isPresent(minute) ? 1 : undefined), labels);
  const addStates = (name: string, states: string[], getState: (minute: number) => string): void => {
    for (const state of states) addSeries(name, (minute) => Number(getState(minute) === state), { state });
  };

  const getUtilization = (minute: number): number => {
    if (!isAllocated || isFailed(minute) || isIdle(minute)) return 0;
    return isStalled(minute) ? 1 : 0.86 + 0.08 * Math.sin(minute / 7 + nodeIndex) + 0.04 * Math.sin(minute * 1.3 + gpu);
  };
  const getWork = (minute: number): number => (isStalled(minute) ? 0 : getUtilization(minute));
  const getStalledRatio = (minute: number): number => Number(isStalled(minute));
  const getEfficiency = (minute: number): number => 0.5 * getWork(minute);
  const getPower = (minute: number): number => 70 + (isCapped(minute) ? 380 : 470) * getWork(minute);
  const getPowerLimit = (minute: number): number => (isCapped(minute) ? 560 : MAX_POWER_WATTS);
  const getTargetClock = (minute: number): number => (isCapped(minute) ? 1410e6 : MAX_SM_HERTZ);
  const getAppliedClock = (minute: number): number => (isContested(minute) ? 1200e6 : getTargetClock(minute));
  const getClock = (minute: number): number => {
    if (getUtilization(minute) === 0) return 345e6;
    if (isHot(minute) || isStraggler(minute)) return 1110e6;
    return getAppliedClock(minute) - 45e6 * Math.round(1 + Math.sin(minute / 2 + gpu));
  };

  addSeries("gpu_up", 1);
  addSeries("gpu_info", 1, {
    vendor: "nvidia",
    name: "NVIDIA H100 80GB HBM3",
    pci_bus_id: `0000:${18 + 10 * gpu}:00.0`,
    serial: `165292308${nodeIndex}41${gpu}`,
    driver_version: "580.178.04",
    cuda_version: "13.0",
    vbios_version: "96.00.74.00.01",
    numa_node: gpu >> 2,
  });
  addStates("gpu_health_state", ["ok", "degraded", "failed", "unknown"], (minute) => {
    if (isFailed(minute)) return "failed";
    if (isUnreadable(minute)) return "unknown";
    return isHot(minute) ? "degraded" : "ok";
  });
  addInfo("gpu_fault_info", isFailed, { fault: "uncorrectable_memory", severity: "failed", action: "reset" });
  addInfo("gpu_fault_info", isHot, { fault: "thermal_slowdown", severity: "degraded", action: "check_hardware" });
  addInfo("gpu_xid_errors_total", isFailed, { xid: 48 });
  addSeries("gpu_xid_last_timestamp_seconds", (minute) => (isFailed(minute) ? getTimestamp(-18) : undefined), {
    xid: 48,
  });
  addSeries("gpu_fault_source_up", 1, { source: "events" });
  addSeries("gpu_fault_source_up", 1, { source: "kernel_log" });
  addInfo("gpu_recovery_action_info", isFailed, { action: "drain_and_reset" });
  addInfo("gpu_recovery_action_info", (minute) => !isFailed(minute), { action: "none" });
  addReading("gpu_ecc_errors_total", 0, { severity: "correctable" });
  addReading("gpu_ecc_errors_total", (minute) => Number(isFailed(minute)), { severity: "uncorrectable" });
  if (node === "failing") {
    addSeries("gpu_diagnostic_passed", (minute) => Number(!isFailed(minute)));
    addSeries("gpu_diagnostic_timestamp_seconds", (minute) => getTimestamp(isFailed(minute) ? -18 : FIRST_MINUTE));
  }
  addReading("gpu_remapped_rows_total", 0, { cause: "uncorrectable" });
  addReading("gpu_row_remap_pending", 0);
  addReading("gpu_row_remap_failed", 0);

  addReading("gpu_utilization_ratio", getUtilization);
  addReading("gpu_memory_utilization_ratio", (minute) => 0.4 * getUtilization(minute));
  addReading("gpu_activity_ratio", (minute) => 0.9 * getUtilization(minute), { unit: "sm" });
  addReading("gpu_activity_ratio", getEfficiency, { unit: "tensor" });
  addReading("gpu_tensor_peak_seconds_total", integrateRate(getEfficiency));
  addReading("gpu_stalled_seconds_total", integrateRate(getStalledRatio));
  addReading("gpu_busy_seconds_total", integrateRate(getUtilization));
  addReading(
    "gpu_busy_cycles_total",
    integrateRate((minute) => getUtilization(minute) * getClock(minute)),
  );
  addReading("gpu_memory_total_bytes", 85520809984);
  addReading("gpu_memory_used_bytes", isAllocated ? 66e9 + gpu * 1e9 : 0);
  addReading("gpu_processes", Number(isAllocated));
  addReading("gpu_power_watts", getPower);
  addReading("gpu_energy_joules_total", integrateRate(getPower));
  addReading("gpu_temperature_celsius", (minute) => (isHot(minute) ? 89 : 30 + getPower(minute) / 15), {
    sensor: "gpu",
  });
  addReading("gpu_temperature_threshold_celsius", 89, { sensor: "gpu", threshold: "slowdown" });
  addReading("gpu_pcie_link_generation", 5);
  addReading("gpu_pcie_link_max_generation", 5);
  addReading("gpu_pcie_link_width", 16);
  addReading("gpu_pcie_link_max_width", 16);
  addReading("gpu_nvlink_up", 1, { link: 0 });
  for (const direction of ["rx", "tx"]) {
    addReading("gpu_nvlink_throughput_bytes_per_second", (minute) => 60e9 * getUtilization(minute), { direction });
  }
  addReading("gpu_fabric_info", 1, {
    state: "completed",
    status: "ok",
    cluster_uuid: "3e8f6a52-10c4-4b7d-9a35-c07d51e2b964",
    clique_id: 32766,
  });

  addReading("gpu_clock_current_hertz", getClock, { clock: "sm" });
  addReading("gpu_clock_applied_hertz", getAppliedClock, { clock: "sm" });
  addReading("gpu_clock_target_hertz", getTargetClock, { clock: "sm" });
  for (const name of ["gpu_clock_original_hertz", "gpu_clock_default_hertz", "gpu_clock_max_hertz"]) {
    addReading(name, MAX_SM_HERTZ, { clock: "sm" });
  }
  for (const name of ["gpu_clock_current_hertz", "gpu_clock_applied_hertz", "gpu_clock_original_hertz"]) {
    addReading(name, MEMORY_HERTZ, { clock: "memory" });
  }
  for (const clock of ["sm", "memory"]) addReading("gpu_clock_applied_info", 1, { clock, source: "application" });
  for (const name of ["gpu_power_limit_watts", "gpu_power_limit_applied_watts", "gpu_power_limit_target_watts"]) {
    addReading(name, getPowerLimit);
  }
  addReading("gpu_power_limit_original_watts", MAX_POWER_WATTS);
  addReading("gpu_power_limit_default_watts", MAX_POWER_WATTS);
  addSeries("gpu_power_cap_watts", (minute) => (isCapped(minute) ? getPowerLimit(minute) : undefined));
  addInfo("gpu_clock_target_info", isCapped, { setting: "sm", rule: 1 });
  addReading("gpu_clock_event_active", (minute) => Number(getUtilization(minute) === 0), { reason: "idle" });
  addReading("gpu_clock_event_active", 0, { reason: "sw_power_cap" });
  addReading("gpu_clock_event_active", (minute) => Number(isHot(minute)), { reason: "sw_thermal" });
  addReading(
    "gpu_clock_event_seconds_total",
    integrateRate((minute) => Number(isHot(minute))),
    { reason: "sw_thermal" },
  );
  addReading("gpu_clock_drifted", (minute) => Number(isContested(minute)));
  addInfo("gpu_clock_drift_info", isContested, { setting: "sm", cause: "changed" });
  addInfo("gpuwarden_enforcement_reason_info", isContested, { code: "contested", reason: CONTESTED_REASON });
  addInfo("gpuwarden_enforcement_state", () => node !== "enforcing", { state: "off" });
  if (node === "enforcing") {
    addStates("gpuwarden_enforcement_state", ["in_policy", "contested"], (minute) =>
      isContested(minute) ? "contested" : "in_policy",
    );
    const addCorrections = (correctedGpu: number, minutes: number[], labels: Labels): void => {
      const countCorrections: Signal = (minute) =>
        minutes.filter((time) => gpu === correctedGpu && time <= minute).length;
      addSeries("gpuwarden_corrections_total", countCorrections, labels);
    };
    addCorrections(2, [-47], { setting: "sm", cause: "foreign_lock" });
    addCorrections(2, [-33], { setting: "power_limit", cause: "changed" });
    addCorrections(6, [-21, -21, -17, -14, -14], { setting: "sm", cause: "changed" });
  }

  if (isAllocated) {
    const [namespace, pod] =
      nodeIndex % 2
        ? ["research", `llama-70b-pretrain-worker-${nodeIndex}`]
        : ["inference", "chat-api-7d9f8b6c54-x2lqp"];
    const owner: Labels =
      node === "slurm"
        ? { job_id: 4815162 + (gpu >> 2), user: "mgarcia", account: "climate-modelling" }
        : { namespace, pod, container: "main" };
    addSeries("gpu_allocation_info", 1, owner);
    addSeries(
      "gpu_workload_allocated_seconds_total",
      integrateRate(() => 1),
      owner,
    );
    addSeries("gpu_workload_busy_seconds_total", integrateRate(getUtilization), owner);
    addSeries("gpu_workload_energy_joules_total", integrateRate(getPower), owner);
    addSeries("gpu_workload_stalled_seconds_total", integrateRate(getStalledRatio), owner);
    addSeries("gpu_workload_tensor_peak_seconds_total", integrateRate(getEfficiency), owner);
    if (gpu === 0 && node !== "slurm") {
      const labels = { namespace, pod, label_team: nodeIndex % 2 ? "foundation-models" : "assistant" };
      seriesList.push({ name: "gpu_workload_labels_info", labels, signal: () => 1 });
    }
    // The result of a recording rule, which is not evaluated on imported history.
    addSeries("gpu:workload_straggler:clock_ratio", (minute) => (isStraggler(minute) ? 0.57 : undefined), {
      workload: `job ${owner.job_id}`,
    });
    addReading("gpu_workload_memory_used_bytes", 66e9 + gpu * 1e9, owner);
  }
  addSeries(
    "gpu_unallocated_seconds_total",
    integrateRate(() => Number(!isAllocated)),
  );
  addSeries("gpu_unallocated_busy_seconds_total", 0);
  addSeries(
    "gpu_unallocated_energy_joules_total",
    integrateRate((minute) => (isAllocated ? 0 : getPower(minute))),
  );
  return seriesList;
}

function buildNodeSeries(node: keyof typeof NODES, nodeIndex: number): Series[] {
  const isScraped = (minute: number): boolean => node !== "poweredOff" || minute < OUTAGE_MINUTE;
  const isTarget = (minute: number): boolean => node !== "driverless" || minute >= OUTAGE_MINUTE;
  const limitSeries = (series: Series, isPresent: (minute: number) => boolean): Series => ({
    ...series,
    signal: (minute) => (isPresent(minute) ? series.signal(minute) : undefined),
  });
  const driverSeries: Series[] =
    node === "driverless"
      ? [
          {
            name: "gpuwarden_backend_reason_info",
            labels: { backend: "nvidia", reason: DRIVER_ERROR },
            signal: () => 1,
          },
        ]
      : Array.from({ length: GPU_COUNT }, (_, gpu) => buildGpuSeries(node, nodeIndex, gpu)).flat();
  const podName = `gpuwarden-${node === "enforcing" ? "canary-" : ""}x7k2${nodeIndex}`;
  const exportedSeries: Series[] = [
    { name: "gpuwarden_build_info", labels: { version: "1.0.0", exporter_pod: podName }, signal: () => 1 },
    { name: "gpuwarden_backend_up", labels: { backend: "nvidia" }, signal: () => Number(node !== "driverless") },
    ...driverSeries,
  ];
  const upSeries: Series = { name: "up", labels: {}, signal: (minute) => Number(isScraped(minute)) };
  return [upSeries, ...exportedSeries.map((series) => limitSeries(series, isScraped))].map((series) =>
    limitSeries(series, isTarget),
  );
}

/** Converts `minute` to Unix seconds. $HISTORY_END_SECONDS is the end of the history. */
export function getTimestamp(minute: number): number {
  return Number(process.env.HISTORY_END_SECONDS) + 60 * minute;
}

/** Yields the history in the OpenMetrics format, one series at a time. */
export function* generateHistory(): Generator<string> {
  for (const [nodeIndex, node] of (Object.keys(NODES) as (keyof typeof NODES)[]).entries()) {
    for (const { name, labels, signal } of buildNodeSeries(node, nodeIndex)) {
      const pairs = Object.entries({ ...labels, job: "gpuwarden", instance: NODES[node] });
      const selector = `${name}{${pairs.map(([label, value]) => `${label}="${value}"`).join(",")}}`;
      let lines = "";
      for (let minute = FIRST_MINUTE; minute <= 0; minute += SCRAPE_INTERVAL_SECONDS / 60) {
        const value = signal(minute);
        if (value !== undefined) lines += `${selector} ${value} ${getTimestamp(minute)}\n`;
      }
      yield lines;
    }
  }
  yield "# EOF\n";
}

if (import.meta.main) await pipeline(generateHistory(), process.stdout);
