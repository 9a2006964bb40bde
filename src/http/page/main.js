// Entry point: polls the API and renders the page. All scripts share one scope, so this one must be last.

const REFRESH_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 8000;
/** The time without a successful refresh after which the page is marked as stale, as in a hidden tab. */
const MAX_STATUS_AGE_MS = 10_000;
const AUTH_ERROR_STATUS_CODES = [401, 403];
const GATEWAY_ERROR_STATUS_CODES = [502, 503, 504];

// The base URL omits credentials, because `fetch` rejects a URL that contains them. It always ends
// with a slash, because a reverse proxy's path prefix can be requested without one.
const baseUrl = location.origin + location.pathname.replace(/\/?$/, "/");
const filterInput = /** @type {HTMLInputElement} */ (document.getElementById("filter"));
/** @type {PageState} */
const pageState = { nowSeconds: 0, events: [], fetchErrors: {}, isStale: false };
/** The routes whose latest request failed. @type {Set<keyof FetchErrors>} */
const failedRoutes = new Set();
let lastUpdateText = "";
let refreshTimerId = 0;
let staleTimerId = 0;
let isRefreshing = false;
let nextHistoryFetchMs = 0;
/** Whether the page still has to scroll to the card that the URL fragment identifies. */
let isScrollPending = true;

/** @param {NodeStatus} status @param {PageState} state @returns {GpuCard[]} */
function buildCards(status, { events, nowSeconds }) {
  // GPU indices start at 0 for each vendor, so the label includes the vendor if there are several.
  const hasMultipleVendors = new Set(status.gpus.map(({ vendor }) => vendor)).size > 1;
  const eventsByUuid = Map.groupBy(events, ({ uuid }) => uuid);
  return status.gpus.map((gpu) => {
    const gpuEvents = (eventsByUuid.get(gpu.uuid) ?? []).map((event) => markIgnoredEvent(event, gpu));
    return {
      gpu,
      label: joinNonEmpty([hasMultipleVendors && gpu.vendor.toUpperCase(), `GPU ${gpu.index}`], " "),
      notices: [...generateGpuNotices(gpu, status, nowSeconds)].sort(compareSeverity),
      events: gpuEvents,
      incidentSummary: summarizeIncidents(gpuEvents, nowSeconds),
    };
  });
}

function renderPage() {
  const { status, isStale } = pageState;
  if (!status) return;
  const cards = buildCards(status, pageState);
  const linkedCard = findLinkedCard(cards);
  if (isScrollPending && linkedCard && !filterCards(cards, filterInput.value).includes(linkedCard)) {
    setFilter("", location.hash);
  }
  const matchingCards = filterCards(cards, filterInput.value);
  const { title, panel } = renderSummary(status, cards, pageState);
  // Scroll anchoring: while the filter is above the viewport, the first visible card keeps its viewport offset.
  const scrollAnchor = [...document.querySelectorAll("article")].find(
    (card) => card.getBoundingClientRect().bottom > 0,
  );
  const previousAnchorTop = scrollAnchor?.getBoundingClientRect().top ?? 0;
  const isScrolledPastFilter = filterInput.getBoundingClientRect().top < 0;
  const hasSimulatedGpus = status.gpus.some((gpu) => gpu.simulated);
  const matchCountText = `Showing ${matchingCards.length} of ${formatCount(cards.length, "GPU")}`;

  document.title = joinNonEmpty([status.node, isStale ? "Stale data" : title, "gpuwarden"]);
  document.body.classList.toggle("stale-page", isStale);
  updateElement("node-name", status.node || "gpuwarden");
  updateElement("version", joinNonEmpty([`gpuwarden ${status.version}`, hasSimulatedGpus && "simulated GPUs"]));
  updateElement("summary", panel);
  updateElement("match-count", filterInput.value.trim() && matchCountText);
  updateElement("gpu-cards", ...matchingCards.map((card) => renderCard(card, pageState, card === linkedCard)));
  if (isScrollPending && linkedCard) {
    document.querySelector(".link-target")?.scrollIntoView();
  } else if (isScrolledPastFilter && scrollAnchor?.isConnected) {
    scrollBy(0, scrollAnchor.getBoundingClientRect().top - previousAnchorTop);
  }
  if (linkedCard || status.ready) isScrollPending = false;
}

/**
 * Sets the filter to `query`, and stores it in the URL's `q` parameter so that the URL can be shared.
 * @param {string} query @param {string} fragment The new URL fragment.
 */
function setFilter(query, fragment) {
  if (filterInput.value !== query) filterInput.value = query;
  const url = new URL(document.URL);
  if (query) url.searchParams.set("q", query);
  else url.searchParams.delete("q");
  url.hash = fragment;
  history.replaceState(null, "", url);
}

/** @param {unknown} error An HTTP status code, or the exception that the request threw. */
function describeFetchError(error) {
  if (typeof error === "number") {
    if (AUTH_ERROR_STATUS_CODES.includes(error)) return "Access was refused. Reload the page to sign in again.";
    if (GATEWAY_ERROR_STATUS_CODES.includes(error)) return `A proxy cannot reach gpuwarden (HTTP ${error}).`;
    return `The server answered with an error (HTTP ${error}).`;
  }
  if (error instanceof SyntaxError) return "Something other than gpuwarden answered, such as a sign-in page.";
  if (error instanceof DOMException) return `gpuwarden did not answer within ${REQUEST_TIMEOUT_MS / MS_PER_SECOND} s.`;
  return "gpuwarden cannot be reached. It may have stopped, or the network may be down.";
}

/**
 * Fetches `route` and returns its JSON body and `Date` header. If the request fails or `arrayField`
 * of the body is not an array, records the error in `pageState.fetchErrors` and returns `undefined`.
 * With `canTolerateFailure`, only a repeated failure is recorded, since a restart can interrupt one request.
 * @param {keyof FetchErrors} route @param {string} arrayField
 */
async function fetchRoute(route, arrayField, { canTolerateFailure = false } = {}) {
  try {
    const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
    const response = await fetch(`${baseUrl}api/v1/${route}`, { cache: "no-store", signal });
    if (!response.ok) throw response.status;
    const body = await response.json();
    if (!Array.isArray(body?.[arrayField]))
      throw new SyntaxError(`field ${arrayField} of api/v1/${route} is not an array`);
    pageState.fetchErrors[route] = undefined;
    failedRoutes.delete(route);
    return { body, dateSeconds: Date.parse(response.headers.get("date") ?? "") / MS_PER_SECOND };
  } catch (error) {
    if (!canTolerateFailure || failedRoutes.has(route)) pageState.fetchErrors[route] = describeFetchError(error);
    failedRoutes.add(route);
  }
}

async function refreshHistory() {
  const requestStartMs = performance.now();
  nextHistoryFetchMs = Infinity;
  const response = await fetchRoute("history", "gpus", { canTolerateFailure: true });
  pageState.history = response?.body ?? pageState.history;
  // A failed request is repeated at the next refresh.
  nextHistoryFetchMs = response ? requestStartMs + response.body.step_seconds * MS_PER_SECOND : 0;
  if (!isRefreshing) renderPage();
}

/** Fetches the events, and sets the node's time. @param {number} statusDateSeconds The status response's `Date`. */
async function refreshEvents(statusDateSeconds) {
  const response = await fetchRoute("events", "events", { canTolerateFailure: pageState.startSeconds != null });
  if (!response) {
    // Throttling that was ongoing is known only until its last recorded time.
    pageState.events = pageState.events.map((event) => ({ ...event, ongoing: false }));
    pageState.nowSeconds = statusDateSeconds || pageState.nowSeconds;
    return;
  }
  pageState.events = response.body.events;
  pageState.startSeconds = response.body.start_unix_seconds;
  // Ages are computed from the node's clock, which can differ from the browser's clock.
  pageState.nowSeconds = response.body.now_unix_seconds;
}

function markPageStale() {
  pageState.isStale = true;
  renderPage();
}

async function refreshPage() {
  clearTimeout(refreshTimerId);
  if (isRefreshing || document.hidden) return;
  isRefreshing = true;
  // The other routes are requested only after this one succeeds, so they record no errors during an outage.
  const statusResponse = await fetchRoute("gpus", "gpus");
  if (statusResponse) {
    const responseDate = new Date();
    // The history request is not awaited, so its latency does not delay the status update.
    if (performance.now() >= nextHistoryFetchMs) refreshHistory();
    await refreshEvents(statusResponse.dateSeconds);
    pageState.status = statusResponse.body;
    lastUpdateText = responseDate.toLocaleString();
    updateElement("update-time", `Updated ${responseDate.toLocaleTimeString()}`);
    clearTimeout(staleTimerId);
    staleTimerId = setTimeout(markPageStale, MAX_STATUS_AGE_MS);
  } else {
    failedRoutes.clear();
    pageState.fetchErrors = { gpus: pageState.fetchErrors.gpus };
    if (Number.isFinite(nextHistoryFetchMs)) nextHistoryFetchMs = 0;
  }
  pageState.isStale = !statusResponse;
  isRefreshing = false;
  refreshTimerId = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  updateElement("stale-alert", !statusResponse && renderStaleAlert());
  if (!lastUpdateText) document.title = "No data · gpuwarden";
  renderPage();
}

function renderStaleAlert() {
  return createElement(
    "p",
    { class: "panel error" },
    createElement("strong", {}, lastUpdateText ? "Stale data" : "No data"),
    lastUpdateText && ` from ${lastUpdateText}, which the ages above count from`,
    `. ${pageState.fetchErrors.gpus} This page keeps trying.`,
  );
}

/** Applies the URL's `q` parameter and fragment to the page. */
function applyUrlState() {
  filterInput.value = new URLSearchParams(location.search).get("q") ?? "";
  isScrollPending = true;
  renderPage();
}

for (const link of document.querySelectorAll("nav a")) link.setAttribute("href", baseUrl + link.getAttribute("href"));
filterInput.addEventListener("input", () => {
  setFilter(filterInput.value, "");
  renderPage();
});
// `popstate` also fires on navigation to a GPU's fragment link.
addEventListener("popstate", applyUrlState);
document.addEventListener("toggle", renderPage, true);
document.addEventListener("visibilitychange", refreshPage);
applyUrlState();
refreshPage();
