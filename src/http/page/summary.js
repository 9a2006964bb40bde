// Renders the summary panel: the headline, the node's notices and the problem list.

/** Titles of the notices that the problem list includes although they are not warnings. */
const LISTED_INFO_TITLES = [BELOW_DEFAULT_TITLE, STALLED_TITLE, STALE_READINGS_TITLE];

/** @param {NodeStatus} status @param {FetchErrors} fetchErrors @returns {Generator<Notice>} */
function* generateNodeNotices({ backends, detached, message, config_error, kubelet }, fetchErrors) {
  // If `detached` or `message` is set, the headline already reports why the backends are down.
  for (const { name, up, reason } of detached || message ? [] : backends) {
    if (!up) yield { severity: "error", title: `${name.toUpperCase()} backend down`, detail: reason };
  }
  if (config_error != null) yield { severity: "warning", title: "Config refused", detail: config_error };
  if (kubelet === "down") {
    yield { severity: "warning", title: "Kubelet down", detail: "Pod names may be missing or old." };
  }
  if (fetchErrors.events) yield { severity: "warning", title: "Events not loaded", detail: fetchErrors.events };
  if (fetchErrors.history) yield { severity: "warning", title: "History not loaded", detail: fetchErrors.history };
}

/**
 * @param {NodeStatus} status @param {GpuCard[]} cards @param {Notice[]} nodeNotices
 * @param {string} nodeIncidentSummary @param {PageState} state @returns {Notice}
 */
function buildHeadline({ detached, message, ready }, cards, nodeNotices, nodeIncidentSummary, state) {
  const gpuCountText = formatCount(cards.length, "GPU");
  const problemGpuCount = cards.filter(({ notices }) => notices.some(isWarningOrError)).length;
  const unknownGpuCount = cards.filter(({ gpu }) => gpu.verdict.state !== "ok").length;
  const [belowDefaultGpuCount, stalledGpuCount, lateGpuCount] = [
    BELOW_DEFAULT_TITLE,
    STALLED_TITLE,
    STALE_READINGS_TITLE,
  ].map((title) => cards.filter((card) => hasNotice(card, title)).length);
  const incidentGpuCount = cards.filter(({ incidentSummary }) => incidentSummary).length;
  /** @param {string} title @returns {Notice} */
  const buildInfoNotice = (title) => ({ severity: "info", title });
  if (detached) {
    const detail = "Nothing is read or enforced until “gpuwarden attach” is run.";
    return { severity: "warning", title: "Detached", detail };
  }
  if (message) return { severity: "warning", title: "No GPUs", detail: message };
  if (problemGpuCount) {
    const verb = problemGpuCount === 1 ? "needs" : "need";
    return buildInfoNotice(`${problemGpuCount} of ${gpuCountText} ${verb} attention`);
  }
  if (nodeNotices.length) return buildInfoNotice("The node needs attention");
  if (!ready || !cards.length) return buildInfoNotice("Waiting for the first poll");
  if (unknownGpuCount) return buildInfoNotice(`The health of ${unknownGpuCount} of ${gpuCountText} is unknown`);
  if (lateGpuCount) return buildInfoNotice(`The readings of ${lateGpuCount} of ${gpuCountText} are late`);
  if (stalledGpuCount) return buildInfoNotice(`A workload is stalled on ${stalledGpuCount} of ${gpuCountText}`);
  if (incidentGpuCount) return buildInfoNotice(`${incidentGpuCount} of ${gpuCountText} had trouble in the last 15 min`);
  if (nodeIncidentSummary) return buildInfoNotice("The node had trouble in the last 15 min");
  if (belowDefaultGpuCount) {
    const verb = belowDefaultGpuCount === 1 ? "is" : "are";
    return buildInfoNotice(`${belowDefaultGpuCount} of ${gpuCountText} ${verb} held below default`);
  }
  const startSeconds = getRecentStartSeconds(state);
  const stateText =
    startSeconds == null
      ? "nothing needs attention"
      : `no trouble since ${formatClockTime(startSeconds, state.nowSeconds)}`;
  return { severity: "ok", title: `${gpuCountText}, ${stateText}` };
}

/** Renders one list item per severity and title, with links to the affected GPUs. @param {GpuCard[]} cards */
function renderGpuProblems(cards) {
  const occurrences = cards.flatMap((card) =>
    card.notices
      .filter((notice) => isWarningOrError(notice) || LISTED_INFO_TITLES.includes(notice.title))
      .map(({ severity, title }) => ({ notice: { severity, title }, card })),
  );
  const problems = [...Map.groupBy(occurrences, ({ notice }) => notice.severity + notice.title).values()].map(
    (group) => ({ notice: group[0].notice, affectedCards: [...new Set(group.map(({ card }) => card))] }),
  );
  const recoveredCards = cards.filter(
    ({ incidentSummary, notices }) => incidentSummary && !notices.some(isWarningOrError),
  );
  if (recoveredCards.length) {
    problems.push({ notice: { severity: "warning", title: "Recent trouble" }, affectedCards: recoveredCards });
  }
  return problems
    .sort((left, right) => compareSeverity(left.notice, right.notice))
    .map(({ notice, affectedCards }) => renderNotice("li", notice, ...affectedCards.map(renderCardLink)));
}

/** Renders the service's start time, if the history window extends before it. @param {PageState} state */
function renderRecordStart(state) {
  const startSeconds = getRecentStartSeconds(state);
  if (startSeconds == null) return null;
  const timeText = `${formatClockTime(startSeconds, state.nowSeconds)} (${formatAge(state.nowSeconds - startSeconds)})`;
  const text = `The record begins at ${timeText}, when gpuwarden started. Earlier events are unknown.`;
  return createElement("p", { class: "record-start" }, text);
}

/**
 * Returns the headline's title and the summary panel.
 * @param {NodeStatus} status @param {GpuCard[]} cards @param {PageState} state
 */
function renderSummary(status, cards, state) {
  const { nowSeconds, events, fetchErrors, isStale } = state;
  // A removed GPU has no card, so its events are listed with the node's events.
  const nodeEvents = events
    .filter(({ uuid }) => !status.gpus.some((gpu) => gpu.uuid === uuid))
    .map((event) => ({
      ...event,
      message: joinNonEmpty([event.gpu != null && `GPU ${event.gpu}`, event.message], ": "),
    }));
  const incidentSummary = summarizeIncidents(nodeEvents, nowSeconds);
  const nodeNotices = [...generateNodeNotices(status, fetchErrors)];
  const { severity, title, detail } = buildHeadline(status, cards, nodeNotices, incidentSummary, state);
  const problemItems = renderGpuProblems(cards);
  const headingText = isStale ? `Last known: ${title}` : title;
  const panel = createElement(
    "div",
    { class: "panel" },
    severity === "info" || isStale ? createElement("h2", {}, headingText) : renderNotice("h2", { severity, title }),
    detail && createElement("p", {}, detail),
    renderNoticeList(nodeNotices),
    problemItems.length > 0 && createElement("ul", { class: "problem-list" }, ...problemItems),
    renderEventList("events-node", nodeEvents, incidentSummary, state),
    renderRecordStart(state),
  );
  return { title, panel };
}
