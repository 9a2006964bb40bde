// Renders the event history and the sparklines of the last 15 minutes.

const HISTORY_WINDOW_SECONDS = 900;
const MAX_COLLAPSED_EVENTS = 3;
/** The number of events that the service retains for each GPU, and for the node. */
const MAX_RETAINED_EVENTS = 50;
/** Height of a sparkline's `viewBox`. Its width is `HISTORY_WINDOW_SECONDS`. */
const SPARKLINE_HEIGHT = 100;
/** Maximum interval between consecutive history points, as a multiple of `step_seconds`. */
const MAX_POINT_INTERVAL_STEPS = 1.5;
/** Maximum age of a current series' last point, as a multiple of `step_seconds`. Includes the fetch interval. */
const MAX_LAST_POINT_AGE_STEPS = 4;
const TIMESTAMP_ROUNDING_SECONDS = 1;
/** Maps each event kind that is an incident to its display name. @type {Record<string, string>} */
const INCIDENT_NAMES = {
  drift: "drift",
  write_failed: "failed write",
  throttling: "slowdown",
  fault: "fault",
  down: "outage",
  reload_refused: "refused reload",
};
/** Maps a fault to the kind of event that reports the same incident. @type {Record<string, string>} */
const DUPLICATE_EVENT_KINDS = {
  thermal_slowdown: "throttling",
  power_brake: "throttling",
  lost: "down",
  missing: "down",
  hung: "down",
  not_answering: "down",
};

/** Whether `event` is throttling at the power limit, which is normal under load. @param {GpuEvent} event */
const isPowerThrottling = ({ reason }) => reason === "sw_power_cap";
/** @param {GpuEvent} event */
const isIncident = (event) => event.kind in INCIDENT_NAMES && !isPowerThrottling(event) && !event.ignored;
/** @param {GpuEvent} event */
const getEpisodeCount = (event) => event.episode_count ?? 1;
/** @param {GpuEvent} event @param {number} nowSeconds */
const getEndSeconds = (event, nowSeconds) =>
  event.ongoing ? nowSeconds : (event.until_unix_seconds ?? event.unix_seconds);
/** @param {GpuEvent} event @param {number} nowSeconds */
const isInHistoryWindow = (event, nowSeconds) => nowSeconds - getEndSeconds(event, nowSeconds) < HISTORY_WINDOW_SECONDS;
/** Returns the service's start time if it is within the history window, and otherwise null. @param {PageState} state */
const getRecentStartSeconds = ({ startSeconds, nowSeconds }) =>
  startSeconds != null && nowSeconds - startSeconds < HISTORY_WINDOW_SECONDS ? startSeconds : null;

/**
 * Returns `event` with `ignored` set if it concerns a held setting.
 * @param {GpuEvent} event @param {Gpu} gpu @returns {GpuEvent}
 */
const markIgnoredEvent = (event, { clocks }) =>
  event.setting && clocks?.settings[event.setting].held ? { ...event, ignored: true } : event;

/**
 * Returns the episode count and throttled time of `events`, which are sorted by start time. Events that
 * overlap report one slowdown under several reasons, so only the largest values among them are added.
 * @param {GpuEvent[]} events @param {number} nowSeconds
 */
function sumSlowdowns(events, nowSeconds) {
  /** @type {GpuEvent[][]} */
  const groups = [];
  for (const event of events) {
    const lastGroup = groups.at(-1);
    if (lastGroup?.some((other) => event.unix_seconds <= getEndSeconds(other, nowSeconds))) lastGroup.push(event);
    else groups.push([event]);
  }
  /** @param {(event: GpuEvent) => number} getValue */
  const sumMaxima = (getValue) => groups.reduce((sum, group) => sum + Math.max(...group.map(getValue)), 0);
  return {
    episodeCount: sumMaxima(getEpisodeCount),
    durationSeconds: sumMaxima((event) => event.duration_seconds ?? 0),
    // The episodes of overlapping events can alternate instead of coinciding.
    isLowerBound: groups.some((group) => group.length > 1 && group.some((event) => getEpisodeCount(event) > 1)),
  };
}

/**
 * Counts the outages in `events`. One that started before the window has only its `up` event.
 * @param {GpuEvent[]} events
 */
function countOutages(events) {
  let outageCount = 0;
  /** @type {(string | null)[]} */
  const openUuids = [];
  for (const { kind, uuid } of events) {
    const openIndex = openUuids.indexOf(uuid);
    if (kind === "down") openUuids.push(uuid);
    if (kind === "up" && openIndex >= 0) openUuids.splice(openIndex, 1);
    else if (kind === "down" || kind === "up") outageCount++;
  }
  return outageCount;
}

/**
 * Formats the incident counts of the history window, such as "7 drifts, 6 slowdowns (24 s in all)".
 * @param {GpuEvent[]} events @param {number} nowSeconds
 */
function summarizeIncidents(events, nowSeconds) {
  const recentEvents = events.filter(
    (event) => isInHistoryWindow(event, nowSeconds) && !isPowerThrottling(event) && !event.ignored,
  );
  const recentKinds = new Set(recentEvents.map(({ kind }) => kind));
  const eventsByKind = Map.groupBy(
    recentEvents.filter(({ fault }) => !(fault && recentKinds.has(DUPLICATE_EVENT_KINDS[fault]))),
    ({ kind }) => kind,
  );
  /** @param {string} kind */
  const countEvents = (kind) => eventsByKind.get(kind)?.length ?? 0;
  const throttlingEvents = eventsByKind.get("throttling") ?? [];
  const slowdowns = sumSlowdowns(throttlingEvents, nowSeconds);
  /** @type {Record<string, number>} */
  const incidentCounts = {
    throttling: slowdowns.episodeCount,
    // A fault that started before the window has only its `fault_ended` event in the window.
    fault: Math.max(countEvents("fault"), countEvents("fault_ended")),
    down: countOutages(recentEvents),
  };
  const firstSlowdownSeconds = throttlingEvents[0]?.unix_seconds ?? nowSeconds;
  const slowdownDetail = joinNonEmpty(
    [
      formatPreciseDuration(slowdowns.durationSeconds),
      slowdowns.episodeCount > 1 && "in all",
      // An event's totals include its episodes from before the window.
      nowSeconds - firstSlowdownSeconds > HISTORY_WINDOW_SECONDS &&
        `since ${formatClockTime(firstSlowdownSeconds, nowSeconds)}`,
    ],
    " ",
  );
  const formattedCounts = Object.entries(INCIDENT_NAMES).map(([kind, name]) => {
    const incidentCount = incidentCounts[kind] ?? countEvents(kind);
    return (
      incidentCount > 0 && formatCount(incidentCount, name) + (kind === "throttling" ? ` (${slowdownDetail})` : "")
    );
  });
  const summary = joinNonEmpty(formattedCounts, ", ");
  const hasEvictedEvents = events.length >= MAX_RETAINED_EVENTS && isInHistoryWindow(events[0], nowSeconds);
  return summary && (hasEvictedEvents || slowdowns.isLowerBound) ? `at least ${summary}` : summary;
}

/** Formats the throttled time of `event`, which excludes the gaps between its episodes. @param {GpuEvent} event */
function formatThrottledTime(event) {
  if (event.duration_seconds == null) return null;
  const durationText = formatPreciseDuration(event.duration_seconds);
  return getEpisodeCount(event) > 1 ? `${event.episode_count} times, ${durationText} in all` : `for ${durationText}`;
}

/** @param {GpuEvent} event @param {number} nowSeconds */
function renderEvent(event, nowSeconds) {
  const endSeconds = getEndSeconds(event, nowSeconds);
  const startText = formatClockTime(event.unix_seconds, nowSeconds);
  const endText = endSeconds - event.unix_seconds >= 1 && formatClockTime(endSeconds, event.unix_seconds);
  const timeText = event.ongoing
    ? `${startText} to now`
    : joinNonEmpty([joinNonEmpty([startText, endText], " to "), formatAge(nowSeconds - endSeconds)]);
  const throttledText = formatThrottledTime(event);
  const message = throttledText ? `${event.message.replace(/\.$/, "")}, ${throttledText}` : event.message;
  return createElement(
    "li",
    { class: isIncident(event) && isInHistoryWindow(event, nowSeconds) ? "warning" : "info" },
    createElement("small", {}, timeText),
    createElement("span", {}, message),
  );
}

/**
 * Renders `events` in descending order of end time. `detailsId` is the ID of the element that expands the list.
 * @param {string} detailsId @param {GpuEvent[]} events @param {string} incidentSummary @param {PageState} state
 */
function renderEventList(detailsId, events, incidentSummary, state) {
  if (!events.length) return null;
  const { nowSeconds } = state;
  const sortedEvents = events
    .toSorted((left, right) => getEndSeconds(left, nowSeconds) - getEndSeconds(right, nowSeconds))
    .reverse();
  const collapsedEvents = sortedEvents.filter((event) => !isPowerThrottling(event)).slice(0, MAX_COLLAPSED_EVENTS);
  // The full list is rendered only while expanded, because a large node has thousands of events.
  const isExpanded = document.getElementById(detailsId)?.hasAttribute("open");
  const items = (isExpanded ? sortedEvents : collapsedEvents).map((event) => renderEvent(event, nowSeconds));
  const startSeconds = getRecentStartSeconds(state);
  const title = startSeconds == null ? "Last 15 min" : `Since ${formatClockTime(startSeconds, nowSeconds)}`;
  return createElement(
    "div",
    { class: "events" },
    incidentSummary && renderNotice("p", { severity: "warning", title, detail: incidentSummary }),
    events.length > collapsedEvents.length &&
      createElement("details", { id: detailsId }, createElement("summary", {}, `All events (${events.length})`)),
    items.length > 0 && createElement("ol", { "aria-label": "Events" }, ...items),
  );
}

/**
 * Renders one sparkline per history column. Each y-axis starts at zero.
 * @param {GpuCard} card @param {PageState} state
 */
function renderSparklines({ gpu, events }, state) {
  const { history, nowSeconds } = state;
  const startSeconds = nowSeconds - HISTORY_WINDOW_SECONDS;
  const allPoints = history?.gpus.find(({ uuid }) => uuid === gpu.uuid)?.points ?? [];
  const points = allPoints.filter(([unixSeconds]) => unixSeconds >= startSeconds);
  const stepSeconds = history?.step_seconds ?? 0;
  const maxIntervalSeconds = stepSeconds * MAX_POINT_INTERVAL_STEPS + TIMESTAMP_ROUNDING_SECONDS;
  /** @param {number} unixSeconds */
  const computeX = (unixSeconds) =>
    Math.round(Math.min(Math.max(unixSeconds - startSeconds, 0), HISTORY_WINDOW_SECONDS));
  /** @param {number} firstSeconds @param {number} lastSeconds */
  const formatIntervalPath = (firstSeconds, lastSeconds) =>
    `M${computeX(firstSeconds)} 0V${SPARKLINE_HEIGHT}H${computeX(lastSeconds)}V0`;
  const incidents = events.filter((event) => isIncident(event) && isInHistoryWindow(event, nowSeconds));
  /** @param {{isIntermittent: boolean}} options */
  const formatIncidentPath = ({ isIntermittent }) =>
    incidents
      .filter((event) => getEpisodeCount(event) > 1 === isIntermittent)
      .map((event) => formatIntervalPath(event.unix_seconds, getEndSeconds(event, nowSeconds)))
      .join("");
  const recordStartSeconds = getRecentStartSeconds(state);
  const unrecordedPercent = (100 * computeX(recordStartSeconds ?? startSeconds)) / HISTORY_WINDOW_SECONDS;
  const style = `--unrecorded-width:${unrecordedPercent.toFixed(1)}%`;

  /** @param {SparklineOptions} options */
  const renderSparkline = ({ columnIndex, label, unit, divisor, softMax }) => {
    const values = points.map((point) => point[columnIndex]).filter((value) => value != null);
    const lastPointAgeSeconds = nowSeconds - (points.findLast((point) => point[columnIndex] != null)?.[0] ?? 0);
    const isStale =
      values.length > 0 && (gpu.health !== "up" || lastPointAgeSeconds > stepSeconds * MAX_LAST_POINT_AGE_STEPS);
    const axisMax = Math.max(softMax ?? 0, ...values) || 1;
    const pathCommands = points.map((point, index) => {
      const value = point[columnIndex];
      if (value == null) return "";
      const previousPoint = points[index - 1];
      const isContiguous = previousPoint?.[columnIndex] != null && point[0] - previousPoint[0] <= maxIntervalSeconds;
      const y = Math.round(SPARKLINE_HEIGHT - (SPARKLINE_HEIGHT * value) / axisMax);
      const coordinates = `${computeX(point[0])} ${y}`;
      // The zero-length segment "h0" renders an isolated point as a dot.
      return isContiguous ? `L${coordinates}` : `M${coordinates}h0`;
    });
    const bounds = new Set([Math.min(...values), Math.max(...values)].map((value) => formatInteger(value, divisor)));
    const viewBox = `0 0 ${HISTORY_WINDOW_SECONDS} ${SPARKLINE_HEIGHT}`;
    return [
      createElement("small", {}, label),
      createElement(
        "svg",
        { viewBox, preserveAspectRatio: "none", "aria-hidden": "true" },
        createElement("path", { class: "incident", d: formatIncidentPath({ isIntermittent: false }) }),
        createElement("path", { class: "intermittent", d: formatIncidentPath({ isIntermittent: true }) }),
        createElement("path", { class: isStale ? "series stale" : "series", d: pathCommands.join("") }),
      ),
      createElement(
        "small",
        {},
        values.length ? [...bounds].join("–") + unit : MISSING_VALUE_TEXT,
        isStale && createElement("em", {}, formatAge(lastPointAgeSeconds)),
      ),
    ];
  };
  const settings = gpu.clocks?.settings;
  const sparklineOptions = [
    { columnIndex: 1, label: "SM", unit: " MHz", divisor: HERTZ_PER_MHZ, softMax: settings?.sm.max },
    { columnIndex: 2, label: "Util", unit: "%", divisor: RATIO_PER_PERCENT, softMax: 1 },
    { columnIndex: 3, label: "Power", unit: " W", divisor: 1, softMax: settings?.power_limit.default },
  ];
  const timeLabels = ["15 min ago", "now"].map((text) => createElement("small", {}, text));
  return createElement(
    "div",
    { class: "sparklines", role: "group", "aria-label": "The last 15 minutes", style },
    ...sparklineOptions.flatMap(renderSparkline),
    createElement("div", { class: "time-axis" }, ...timeLabels),
  );
}
