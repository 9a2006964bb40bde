// Metric lookup and value formatting.

const MISSING_VALUE_TEXT = "–";
const HERTZ_PER_MHZ = 1e6;
const RATIO_PER_PERCENT = 0.01;
const BYTES_PER_MIB = 2 ** 20;
const BYTES_PER_GIB = 2 ** 30;
const MS_PER_SECOND = 1000;
const SECONDS_PER_MINUTE = 60;
const SECONDS_PER_HOUR = 3600;
const SECONDS_PER_DAY = 86400;
/**
 * For each reading group that the page displays, the age above which a value is displayed with its
 * age. Each request reads `activity`. The service reads the others every 20 s while a GPU has a workload.
 */
const MAX_CURRENT_AGE_SECONDS = { activity: 5, workloads: 30, profiling: 30 };

/** @type {SettingKind[]} */
const SETTING_KINDS = [
  { key: "sm", rowHeader: "SM", title: "SM clock", unit: "MHz", divisor: HERTZ_PER_MHZ },
  { key: "memory", rowHeader: "Memory", title: "Memory clock", unit: "MHz", divisor: HERTZ_PER_MHZ },
  { key: "power_limit", rowHeader: "Power limit", title: "Power limit", unit: "W", divisor: 1 },
];

/**
 * Returns the value of the first reading of `metric` that matches all `labels`.
 * @param {Gpu} gpu @param {string} metric @param {Record<string, string | undefined>} labels
 */
function getMetricValue(gpu, metric, labels = {}) {
  const expectedLabels = Object.entries(labels);
  return gpu.readings.find(
    (reading) => reading.metric === metric && expectedLabels.every(([name, value]) => reading[name] === value),
  )?.value;
}

/**
 * Returns the value of `label` for each non-zero reading of `metric`.
 * @param {Gpu} gpu @param {string} metric @param {string} label
 */
const getActiveLabelValues = (gpu, metric, label) =>
  gpu.readings.filter((reading) => reading.metric === metric && reading.value).map((reading) => String(reading[label]));

/**
 * Returns the formatted age of the readings of `group`, or null if they are current.
 * @param {Gpu} gpu @param {keyof typeof MAX_CURRENT_AGE_SECONDS} group @param {number} nowSeconds
 */
function formatStaleAge(gpu, group, nowSeconds) {
  const ageSeconds = nowSeconds - (gpu.read_unix_seconds[group] ?? nowSeconds);
  return ageSeconds > MAX_CURRENT_AGE_SECONDS[group] ? formatAge(ageSeconds) : null;
}

/** Formats the pod, container or job that has an allocation. @param {Allocation} allocation */
function formatOwner({ namespace, pod, container, job_id, user, account, partition }) {
  // A Docker or Podman container has no pod, and `container` is its ID.
  const containerText = pod ? joinNonEmpty([namespace, pod, container], "/") : container && `container ${container}`;
  return joinNonEmpty([containerText, job_id && `job ${job_id}`, joinNonEmpty([user, account, partition], ", ")]);
}

/** Formats each pod label as `key=value`. @param {Allocation} allocation */
const formatPodLabels = ({ labels = {} }) => Object.entries(labels).map(([key, value]) => `${key}=${value}`);
/** @param {OptionalNumber} value */
const formatInteger = (value, divisor = 1) =>
  value == null ? MISSING_VALUE_TEXT : String(Math.round(value / divisor));
/** @param {OptionalNumber} value @param {string} unit */
const formatQuantity = (value, unit, divisor = 1) => (value == null ? null : formatInteger(value, divisor) + unit);
/** @param {OptionalNumber} bytes */
const formatBytes = (bytes) =>
  bytes != null && bytes >= BYTES_PER_GIB
    ? `${(bytes / BYTES_PER_GIB).toFixed(1)} GiB`
    : formatQuantity(bytes, " MiB", BYTES_PER_MIB);
/** @param {OptionalNumber} ratio */
const formatPercent = (ratio) => formatQuantity(ratio, "%", RATIO_PER_PERCENT);
/** @param {number} count @param {string} noun */
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
/** @param {(string | false | null | undefined)[]} parts */
const joinNonEmpty = (parts, separator = " · ") => parts.filter(Boolean).join(separator);
/** @param {string} identifier */
const replaceUnderscores = (identifier) => identifier.replaceAll("_", " ");
/** @param {string} text */
const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {number} seconds */
function formatDuration(seconds) {
  if (seconds < SECONDS_PER_MINUTE) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 2 * SECONDS_PER_HOUR) return `${Math.floor(seconds / SECONDS_PER_MINUTE)} min`;
  if (seconds < 2 * SECONDS_PER_DAY) return `${Math.floor(seconds / SECONDS_PER_HOUR)} h`;
  return `${Math.floor(seconds / SECONDS_PER_DAY)} days`;
}

/** Formats a measured duration, to the second if it is under an hour. @param {number} seconds */
function formatPreciseDuration(seconds) {
  if (seconds < 1) return "under 1 s";
  const roundedSeconds = Math.round(seconds);
  const hours = Math.floor(roundedSeconds / SECONDS_PER_HOUR);
  const minutes = Math.floor((roundedSeconds % SECONDS_PER_HOUR) / SECONDS_PER_MINUTE);
  const remainingSeconds = hours ? 0 : roundedSeconds % SECONDS_PER_MINUTE;
  return joinNonEmpty(
    [hours > 0 && `${hours} h`, minutes > 0 && `${minutes} min`, remainingSeconds > 0 && `${remainingSeconds} s`],
    " ",
  );
}

/** @param {number} seconds */
const formatAge = (seconds) => `${formatDuration(seconds)} ago`;

// The formatters are reused, because `toLocaleString` is too slow for the events of a large node.
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/**
 * Formats `unixSeconds` in the browser's time zone, with the date if it differs from that of `referenceSeconds`.
 * @param {number} unixSeconds @param {number} referenceSeconds
 */
function formatClockTime(unixSeconds, referenceSeconds) {
  const date = new Date(unixSeconds * MS_PER_SECOND);
  const isSameDay = date.toDateString() === new Date(referenceSeconds * MS_PER_SECOND).toDateString();
  return (isSameDay ? TIME_FORMAT : DATE_TIME_FORMAT).format(date);
}
