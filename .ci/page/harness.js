// Test helpers. The binary always serves the page; states that the demo does not produce use mocked API responses.
import assert from "node:assert/strict";
import { after } from "node:test";
import { launchBrowser } from "./browser.js";

export const { DEMO_URL, LARGE_DRY_RUN_URL } = process.env;
export const STATUS_API_URL = `${DEMO_URL}api/v1/gpus`;
export const DEMO_GPU_COUNT = 8;
export const MOBILE_VIEWPORT = { width: 320, height: 640 };
export const HERTZ_PER_MHZ = 1e6;
export const BYTES_PER_GIB = 2 ** 30;
/** The node's Unix time in mocked responses. It is years from the browser's, to detect use of the wrong clock. */
export const NOW_SECONDS = 1_500_000_000;
/** `NOW_SECONDS` is 02:40:00 in this time zone. */
const LOCALE_OPTIONS = { locale: "en-GB", timezoneId: "UTC" };
const DESKTOP_VIEWPORT = { width: 1280, height: 800 };
const ACTION_TIMEOUT_MS = 15_000;
const SECONDS_PER_DAY = 86400;
const HISTORY_STEP_SECONDS = 10;
const MAX_HTML_EXCERPT_LENGTH = 100;

export const demoStatus = await (await fetch(STATUS_API_URL)).json();
const browser = await launchBrowser();
after(() => browser.close());

/**
 * Opens the page at `url`. Any page error, console error or console warning fails the test, except
 * for failed requests if `allowFailedRequests` is set.
 */
export async function openPage(
  testContext,
  { url = DEMO_URL, routeHandlers = {}, allowFailedRequests = false, useFakeClock = false, ...pageOptions } = {},
) {
  const page = await browser.newPage({ viewport: DESKTOP_VIEWPORT, ...LOCALE_OPTIONS, ...pageOptions });
  const errorMessages = [];
  const requestUrls = [];
  page.setDefaultTimeout(ACTION_TIMEOUT_MS);
  page.on("pageerror", (error) => errorMessages.push(error.message));
  page.on("request", (request) => requestUrls.push(request.url()));
  page.on("console", (message) => {
    const isExpected = allowFailedRequests && message.text().startsWith("Failed to load resource");
    if (["error", "warning"].includes(message.type()) && !isExpected) errorMessages.push(message.text());
  });
  testContext.after(async () => {
    await page.close();
    assert.deepEqual(errorMessages, []);
  });
  for (const [name, handler] of Object.entries(routeHandlers)) await page.route(`${DEMO_URL}api/v1/${name}`, handler);
  if (useFakeClock) await page.clock.install();
  await page.goto(url);
  await page.waitForSelector("#summary h2, #stale-alert p");
  return { page, requestUrls };
}

/**
 * Opens the page with a mocked API. `configureMock(status, timeline)` receives a copy of `demoStatus` and
 * empty `events` and `history` arrays, with a `startSeconds` of a day ago. Later changes to either argument
 * apply at the next refresh.
 */
export async function openMockedPage(testContext, configureMock, options = {}) {
  const status = structuredClone(demoStatus);
  const timeline = { events: [], history: [], startSeconds: NOW_SECONDS - SECONDS_PER_DAY };
  configureMock(status, timeline);
  const routeHandlers = {
    gpus: (route) => route.fulfill({ json: status }),
    events: (route) =>
      route.fulfill({
        json: { now_unix_seconds: NOW_SECONDS, start_unix_seconds: timeline.startSeconds, events: timeline.events },
      }),
    history: (route) =>
      route.fulfill({
        json: { now_unix_seconds: NOW_SECONDS, step_seconds: HISTORY_STEP_SECONDS, gpus: timeline.history },
      }),
    ...options.routeHandlers,
  };
  return { status, timeline, ...(await openPage(testContext, { ...options, routeHandlers })) };
}

/** Creates an event that started `ageSeconds` before `NOW_SECONDS`. If `gpu` is null, it is a node event. */
export const createEvent = (gpu, ageSeconds, kind, message, extraFields) => ({
  unix_seconds: NOW_SECONDS - ageSeconds,
  uuid: gpu?.uuid ?? null,
  gpu: gpu?.index ?? null,
  kind,
  message,
  ...extraFields,
});
/** Creates a throttling event that spans `spanSeconds`. By default it is one completed episode. */
export const createThrottlingEvent = (gpu, ageSeconds, spanSeconds, reason, overrides) =>
  createEvent(gpu, ageSeconds, "throttling", reason, {
    reason,
    ongoing: false,
    until_unix_seconds: NOW_SECONDS - ageSeconds + spanSeconds,
    episode_count: 1,
    duration_seconds: spanSeconds,
    ...overrides,
  });
export const createFault = (name, severity, overrides) => ({
  fault: name,
  severity,
  meaning: "The GPU is unhealthy.",
  detail: "XID 1",
  advice: "reset the GPU",
  since_unix_seconds: null,
  ...overrides,
});
export const findReading = (gpu, metric, labels = {}) =>
  gpu.readings.find(
    (reading) => reading.metric === metric && Object.entries(labels).every(([name, value]) => reading[name] === value),
  );
export const setHealthStatus = (gpu, state, ...faults) =>
  Object.assign(gpu, { verdict: { state, faults, ignored_faults: [], unread: null } });
export const markUnreadable = (gpu, availability, reason) =>
  Object.assign(gpu, {
    health: availability,
    clocks: null,
    readings: [],
    read_unix_seconds: {},
    stalled: false,
    verdict: { state: "unknown", faults: [], ignored_faults: [], unread: reason },
  });
export const markLost = (gpu, faultOverrides) =>
  setHealthStatus(markUnreadable(gpu, "down"), "failed", createFault("lost", "failed", faultOverrides));

export const locateCard = (page, cardIndex) => page.locator("article").nth(cardIndex);
export const locateSetting = (page, cardIndex, key) => locateCard(page, cardIndex).locator(`[data-setting=${key}]`);
/** Returns the rendered text of `locator` with whitespace collapsed. */
export const getText = async (locator) => (await locator.innerText()).replace(/\s+/g, " ").trim();
export const getCardText = (page, cardIndex) => getText(locateCard(page, cardIndex));
export const getSummaryText = (page) => getText(page.locator("#summary"));
export const getEventRows = async (container) =>
  (await container.locator(".events li").allInnerTexts()).map((row) => row.replace(/\s+/g, " "));
export const getIncidentSummaries = (page) => page.locator(".events > p").allInnerTexts();
export const isHeadlineOk = async (page) => (await page.locator("#summary h2.ok").count()) === 1;
/** Returns an HTML excerpt of each element that overflows horizontally. */
export const findOverflowingElements = (page) =>
  page.evaluate(
    (maxLength) =>
      [document.documentElement, ...document.querySelectorAll(".panel, th, td")]
        .filter((element) => element.scrollWidth > element.clientWidth)
        .map((element) => element.outerHTML.slice(0, maxLength)),
    MAX_HTML_EXCERPT_LENGTH,
  );
export const setDocumentHidden = (page, isHidden) =>
  page.evaluate((value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
  }, isHidden);
/** Waits until the text content of the element with ID `elementId` differs from its current value. */
export async function waitForTextChange(page, elementId) {
  const initialText = await page.locator(`#${elementId}`).textContent();
  await page.waitForFunction(
    ({ elementId, initialText }) => document.getElementById(elementId).textContent !== initialText,
    { elementId, initialText },
  );
}
