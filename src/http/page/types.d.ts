// Types of the API fields that the page reads, and of its view model. This file is not embedded in the binary.

type OptionalNumber = number | null | undefined;
type MetricReading = { metric: string; value: number; [label: string]: string | number };
type SettingStatus = Record<"applied" | "original" | "target" | "default" | "min" | "max", OptionalNumber> & {
  source: string | null;
  drift: string | null;
  held: boolean;
  target_is_from_rule: boolean;
};
type EnforcementStatus = {
  settings: Record<string, SettingStatus>;
  state: string;
  reason: string | null;
  resolved: string[];
  refused: string[];
  planned_writes: string[];
  writes_ok: number;
  writes_failed: number;
  last_drift_unix_seconds: OptionalNumber;
  cap_watts: OptionalNumber;
  cap_end_unix_seconds: OptionalNumber;
  holds: { owner: string; scope: string }[];
};
type Allocation = Partial<
  Record<"namespace" | "pod" | "container" | "job_id" | "user" | "account" | "partition", string>
> & { mig_instance?: number; memory_bytes: OptionalNumber; labels?: Record<string, string> };
type Fault = Record<"fault" | "severity" | "meaning" | "detail" | "advice", string> & {
  since_unix_seconds: OptionalNumber;
};
type Gpu = {
  vendor: string;
  index: number;
  uuid: string;
  name: string;
  pci_bus_id: string | null;
  driver_version: string;
  simulated: boolean;
  health: string;
  verdict: { state: string; faults: Fault[]; ignored_faults: Fault[]; unread: string | null };
  stalled: boolean;
  clocks: EnforcementStatus | null;
  mig: { id: number; uuid: string; profile: string }[];
  allocations: Allocation[];
  unowned_memory_bytes: OptionalNumber;
  readings: MetricReading[];
  read_unix_seconds: Partial<Record<string, number>>;
  xids: { xid: number; count: number; last_unix_seconds: number }[];
};
/** The response body of `api/v1/gpus`. */
type NodeStatus = {
  version: string;
  node: string;
  ready: boolean;
  detached: boolean;
  config_error: string | null;
  kubelet: string | null;
  message?: string;
  backends: { name: string; up: boolean; reason: string | null }[];
  gpus: Gpu[];
};
/** An element of `events` in the response body of `api/v1/events`. */
type GpuEvent = {
  unix_seconds: number;
  uuid: string | null;
  gpu: number | null;
  kind: string;
  message: string;
  setting?: string;
  reason?: string;
  until_unix_seconds?: number;
  ongoing?: boolean;
  episode_count?: number;
  duration_seconds?: number;
  fault?: string;
  ignored?: boolean;
};
type HistoryPoint = [
  unixSeconds: number,
  smClockHertz: OptionalNumber,
  utilizationRatio: OptionalNumber,
  powerWatts: OptionalNumber,
];
/** The response body of `api/v1/history`. */
type HistoryResponse = { step_seconds: number; gpus: { uuid: string; points: HistoryPoint[] }[] };

/** A severity level, which is also the name of its CSS class. */
type Severity = "info" | "ok" | "warning" | "error";
/** The severity and display text of a state. */
type StateLabel = { severity: Severity; title: string };
/** A status message about a GPU or the node. */
type Notice = StateLabel & { detail?: string | null; recommendedAction?: string };
/** Display properties of a setting. An API value divided by `divisor` is in `unit`. */
type SettingKind = { key: string; rowHeader: string; title: string; unit: string; divisor: number };
/** Display properties of a sparkline. `columnIndex` is an index into a `HistoryPoint`. */
type SparklineOptions = { columnIndex: number; label: string; unit: string; divisor: number; softMax: OptionalNumber };
/** The view model of one GPU. `incidentSummary` is empty if the last 15 minutes had no incident. */
type GpuCard = { gpu: Gpu; label: string; notices: Notice[]; events: GpuEvent[]; incidentSummary: string };
/** For each API route, the error message of the latest request, if that request failed. */
type FetchErrors = { gpus?: string; events?: string; history?: string };
/** The latest successful response of each API route. */
type PageState = {
  /** The node's Unix time. */
  nowSeconds: number;
  /** The Unix time at which the service started, and so its events and history. */
  startSeconds?: number;
  /** Whether the latest refresh failed, or is older than `MAX_STATUS_AGE_MS`. */
  isStale: boolean;
  status?: NodeStatus;
  events: GpuEvent[];
  history?: HistoryResponse;
  fetchErrors: FetchErrors;
};
/** A value that the filter searches, in lower case. */
type SearchField = { name: string; value: string };
/** One term of a filter query. Without `fieldName`, `text` can match any field. */
type SearchTerm = { fieldName?: string; text: string };
/** A child argument of `createElement`. A falsy value renders as empty text. */
type ElementChild = Node | string | false | null | undefined;
