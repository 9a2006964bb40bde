// Tests of the event list and the sparklines.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  createEvent,
  createFault,
  createThrottlingEvent,
  demoStatus,
  findOverflowingElements,
  getCardText,
  getEventRows,
  getIncidentSummaries,
  getSummaryText,
  getText,
  HERTZ_PER_MHZ,
  isHeadlineOk,
  locateCard,
  MOBILE_VIEWPORT,
  NOW_SECONDS,
  openMockedPage,
  openPage,
  STATUS_API_URL,
  setHealthStatus,
} from "./harness.js";

/** Shorter than the page's refresh interval, so the test fails if rendering waits for the second refresh. */
const FIRST_RENDER_TIMEOUT_MS = 1500;
/** The mocked history step of 10 s, less a tolerance for the page load. */
const MIN_HISTORY_FETCH_INTERVAL_MS = 8000;
const MIN_STATUS_REQUESTS_PER_STEP = 4;
const MAX_RETAINED_EVENTS = 50;
const DRIFT_COUNT = 7;
const DRIFT_INTERVAL_SECONDS = 60;

const locateSparklines = (page, cardIndex) => locateCard(page, cardIndex).locator(".sparklines", { hasText: "MHz" });

/** Mocks two GPUs. GPU 1 has `DRIFT_COUNT` drift events, each followed by a correction. */
function mockCorrectedDrifts({ gpus }, { events }) {
  gpus.length = 2;
  for (let ageSeconds = DRIFT_COUNT * DRIFT_INTERVAL_SECONDS; ageSeconds > 0; ageSeconds -= DRIFT_INTERVAL_SECONDS) {
    events.push(createEvent(gpus[1], ageSeconds + 1, "drift", "sm drifted to 900 MHz", { setting: "sm" }));
    events.push(createEvent(gpus[1], ageSeconds, "correction", "sm was corrected", { setting: "sm" }));
  }
}

/** Mocks the history of GPU 0, with one point before the window, one null value and one 20 s gap. */
function mockHistory({ gpus }, { events, history }) {
  const points = [
    [NOW_SECONDS - 905, 345 * HERTZ_PER_MHZ, 0, 70],
    [NOW_SECONDS - 600, 1980 * HERTZ_PER_MHZ, 1, 700],
    [NOW_SECONDS - 585, 990 * HERTZ_PER_MHZ, null, 350],
    [NOW_SECONDS - 575, 990 * HERTZ_PER_MHZ, 0.25, 350],
    [NOW_SECONDS - 555, 1485 * HERTZ_PER_MHZ, 0, 175],
  ];
  history.push({ uuid: gpus[0].uuid, points });
  events.push(createThrottlingEvent(gpus[0], 590, 20, "sw_thermal"));
  events.push(createThrottlingEvent(gpus[0], 100, 20, "sw_power_cap"));
}

/** Opens the page with one healthy GPU and `events`. */
const openPageWithEvents = (testContext, events, options) =>
  openMockedPage(
    testContext,
    ({ gpus }, timeline) => {
      gpus.length = 1;
      timeline.events = events;
    },
    options,
  );

/** Opens the page with one GPU, and responds to `routeName` with HTTP 500. */
const openPageWithFailingRoute = (testContext, routeName) =>
  openMockedPage(testContext, ({ gpus }) => gpus.splice(1), {
    routeHandlers: { [routeName]: (route) => route.fulfill({ status: 500 }) },
    allowFailedRequests: true,
  });

test("initial render includes the demo's events", async (testContext) => {
  const { page } = await openPage(testContext);
  assert.match(await getText(locateCard(page, 3).locator(".events")), /^Since [\d:]+: \d+ drifts? .*1410 MHz/);
  assert.match(await getText(locateCard(page, 5).locator(".events")), /^Since [\d:]+: 1 slowdown \(.*\d s\)/);
});

test("initial render includes the demo's history", async (testContext) => {
  const { page } = await openPage(testContext);
  await locateSparklines(page, 3).waitFor({ timeout: FIRST_RENDER_TIMEOUT_MS });
  assert.match(await getText(locateSparklines(page, 3)), /^SM [\d–]+ MHz Util [\d–]+% Power [\d–]+ W/);
});

test("headline reports corrected drifts as recent incidents", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockCorrectedDrifts);
  assert.equal(await getSummaryText(page), "1 of 2 GPUs had trouble in the last 15 min Recent trouble GPU 1");
  assert.equal(await isHeadlineOk(page), false);
});

test("card with corrected drifts has warning severity", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockCorrectedDrifts);
  assert.match(await getText(page.locator("article.warning")), /^GPU 1 .* Last 15 min: 7 drifts/);
});

test("collapsed event list contains the GPU's three newest events", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockCorrectedDrifts);
  assert.deepEqual(await getEventRows(locateCard(page, 0)), []);
  assert.deepEqual(await getEventRows(locateCard(page, 1)), [
    "02:39:00 · 1 min ago sm was corrected",
    "02:38:59 · 1 min ago sm drifted to 900 MHz",
    "02:38:00 · 2 min ago sm was corrected",
  ]);
});

test("expanded event list contains all events across refreshes", async (testContext) => {
  const { page, timeline } = await openMockedPage(testContext, mockCorrectedDrifts);
  const eventCount = timeline.events.length;
  const eventRows = page.locator(".events li");
  await page.getByText(`All events (${eventCount})`).click();
  await eventRows.nth(eventCount - 1).waitFor();
  timeline.events.push(createEvent(demoStatus.gpus[1], 0, "write", "sm was set"));
  await eventRows.nth(eventCount).waitFor();
});

const [firstGpu] = demoStatus.gpus;
const removedGpu = { uuid: "removed", index: 9 };

for (const [subject, event, expectedSummary, expectedRow] of [
  [
    "completed thermal throttling",
    createThrottlingEvent(firstGpu, 16, 12, "sw_thermal"),
    "1 slowdown (12 s)",
    "02:39:44 to 02:39:56 · 4 s ago sw_thermal, for 12 s",
  ],
  [
    "repeated throttling",
    createThrottlingEvent(firstGpu, 300, 254, "sw_thermal", { episode_count: 6, duration_seconds: 24 }),
    "6 slowdowns (24 s in all)",
    "02:35:00 to 02:39:14 · 46 s ago sw_thermal, 6 times, 24 s in all",
  ],
  [
    "throttling between two samples",
    createThrottlingEvent(firstGpu, 30, 0, "hw_power_brake", { duration_seconds: 2 }),
    "1 slowdown (2 s)",
    "02:39:30 · 30 s ago hw_power_brake, for 2 s",
  ],
  [
    "sub-second throttling",
    createThrottlingEvent(firstGpu, 30, 0, "hw_power_brake", { duration_seconds: 0.3 }),
    "1 slowdown (under 1 s)",
    "02:39:30 · 30 s ago hw_power_brake, for under 1 s",
  ],
  [
    "throttling that started before the window",
    createThrottlingEvent(firstGpu, 7200, 7100, "sw_thermal", { episode_count: 140, duration_seconds: 3900 }),
    "140 slowdowns (1 h 5 min in all since 00:40:00)",
    "00:40:00 to 02:38:20 · 1 min ago sw_thermal, 140 times, 1 h 5 min in all",
  ],
  ["end of an earlier outage", createEvent(null, 30, "up", "up again"), "1 outage", "02:39:30 · 30 s ago up again"],
  [
    "outage 899 s ago",
    createEvent(firstGpu, 899, "down", "GPU is down"),
    "1 outage",
    "02:25:01 · 14 min ago GPU is down",
  ],
  ["cleared fault", createEvent(firstGpu, 30, "fault_ended", "cleared"), "1 fault", "02:39:30 · 30 s ago cleared"],
  ["failed write", createEvent(firstGpu, 30, "write_failed", "denied"), "1 failed write", "02:39:30 · 30 s ago denied"],
  [
    "rejected reload",
    createEvent(null, 30, "reload_refused", "rejected"),
    "1 refused reload",
    "02:39:30 · 30 s ago rejected",
  ],
  [
    "outage of a removed GPU",
    createEvent(removedGpu, 30, "down", "down"),
    "1 outage",
    "02:39:30 · 30 s ago GPU 9: down",
  ],
]) {
  test(`${subject} is a recent incident`, async (testContext) => {
    const { page } = await openPageWithEvents(testContext, [event]);
    assert.deepEqual(await getEventRows(page), [expectedRow]);
    assert.deepEqual(await getIncidentSummaries(page), [`Last 15 min: ${expectedSummary}`]);
    assert.equal(await isHeadlineOk(page), false);
  });
}

for (const [subject, event, expectedRows] of [
  [
    "throttling that ended 901 s ago",
    createThrottlingEvent(firstGpu, 1000, 99, "sw_thermal"),
    ["02:23:20 to 02:24:59 · 15 min ago sw_thermal, for 1 min 39 s"],
  ],
  ["power throttling", createThrottlingEvent(firstGpu, 60, 60, "sw_power_cap", { ongoing: true }), []],
  [
    "ongoing throttling of a healthy GPU",
    createThrottlingEvent(firstGpu, 60, 60, "sw_thermal", { ongoing: true, ignored: true }),
    ["02:39:00 to now sw_thermal, for 1 min"],
  ],
  ["ignored fault", createEvent(firstGpu, 30, "fault", "hot", { ignored: true }), ["02:39:30 · 30 s ago hot"]],
  ["drift on the previous day", createEvent(firstGpu, 10_800, "drift", "sm"), ["13 Jul 2017, 23:40:00 · 3 h ago sm"]],
  ["successful write", createEvent(firstGpu, 30, "write", "sm was set"), ["02:39:30 · 30 s ago sm was set"]],
  ["successful reload", createEvent(null, 30, "reload", "reloaded"), ["02:39:30 · 30 s ago reloaded"]],
]) {
  test(`${subject} is not a recent incident`, async (testContext) => {
    const { page } = await openPageWithEvents(testContext, [event]);
    assert.deepEqual(await getEventRows(page), expectedRows);
    assert.deepEqual(await getIncidentSummaries(page), []);
    assert.equal(await page.locator(".warning").count(), 0);
    assert.equal(await isHeadlineOk(page), true);
  });
}

const repeatedEpisodes = { episode_count: 3, duration_seconds: 6 };

for (const [subject, events, expectedSummary] of [
  ["driver outage", [createEvent(null, 90, "down", "down"), createEvent(null, 30, "up", "up")], "1 outage"],
  [
    "consecutive outages",
    [
      createEvent(firstGpu, 1000, "down", "down"),
      createEvent(firstGpu, 800, "up", "up"),
      createEvent(firstGpu, 90, "down", "down"),
    ],
    "2 outages",
  ],
  [
    "lost GPU",
    [createEvent(firstGpu, 30, "fault", "lost", { fault: "lost" }), createEvent(firstGpu, 30, "down", "down")],
    "1 outage",
  ],
  [
    "slowdown with two reasons",
    [createThrottlingEvent(firstGpu, 60, 10, "sw_thermal"), createThrottlingEvent(firstGpu, 58, 4, "hw_thermal")],
    "1 slowdown (10 s)",
  ],
  [
    "slowdown and its fault",
    [
      createThrottlingEvent(firstGpu, 100, 10, "sw_thermal"),
      createEvent(firstGpu, 100, "fault", "hot", { fault: "thermal_slowdown" }),
      createEvent(firstGpu, 30, "fault_ended", "ended", { fault: "thermal_slowdown" }),
    ],
    "1 slowdown (10 s)",
  ],
  [
    "separate slowdowns",
    [
      createThrottlingEvent(firstGpu, 600, 100, "sw_thermal", repeatedEpisodes),
      createThrottlingEvent(firstGpu, 58, 4, "hw_thermal"),
    ],
    "4 slowdowns (10 s in all)",
  ],
  [
    "interleaved slowdowns",
    [
      createThrottlingEvent(firstGpu, 600, 100, "sw_thermal", repeatedEpisodes),
      createThrottlingEvent(firstGpu, 550, 4, "hw_thermal"),
    ],
    "at least 3 slowdowns (6 s in all)",
  ],
  [
    "a full event log",
    Array.from({ length: MAX_RETAINED_EVENTS }, (_, index) => createEvent(firstGpu, 100 - index, "drift", "sm")),
    "at least 50 drifts",
  ],
]) {
  test(`incident count of ${subject} is "${expectedSummary}"`, async (testContext) => {
    const { page } = await openPageWithEvents(testContext, events);
    assert.deepEqual(await getIncidentSummaries(page), [`Last 15 min: ${expectedSummary}`]);
  });
}

test("ongoing throttling of a degraded GPU is a recent incident", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }, { events }) => {
    setHealthStatus(gpus[0], "degraded", createFault("thermal_slowdown", "degraded"));
    events.push(createThrottlingEvent(gpus[0], 600, 599, "hw_thermal", { ongoing: true }));
  });
  assert.deepEqual(await getEventRows(page), ["02:30:00 to now hw_thermal, for 9 min 59 s"]);
  assert.deepEqual(await getIncidentSummaries(page), ["Last 15 min: 1 slowdown (9 min 59 s)"]);
});

test("fault that an override ignores is not a recent incident", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }, { events }) => {
    gpus.length = 1;
    gpus[0].verdict.ignored_faults = [createFault("pcie_errors", "ignore", { since_unix_seconds: NOW_SECONDS - 30 })];
    events.push(createEvent(gpus[0], 29.9, "fault", "PCIe errors", { ignored: true }));
  });
  assert.match(await getCardText(page, 0), /Ignored by an override: PCIe errors/);
  assert.equal(await page.locator(".warning").count(), 0);
});

test("event times are visible in a mobile viewport, in the browser's time zone", async (testContext) => {
  const options = { viewport: MOBILE_VIEWPORT, hasTouch: true, timezoneId: "Asia/Tokyo" };
  const { page } = await openPageWithEvents(testContext, [createThrottlingEvent(firstGpu, 16, 12, "heat")], options);
  assert.deepEqual(await getEventRows(page), ["11:39:44 to 11:39:56 · 4 s ago heat, for 12 s"]);
  assert.deepEqual(await findOverflowingElements(page), []);
});

/** Opens the page with one healthy GPU, on a service that started `uptimeSeconds` ago. */
const openPageWithUptime = (testContext, uptimeSeconds, events = []) =>
  openMockedPage(testContext, ({ gpus }, timeline) => {
    gpus.length = 1;
    Object.assign(timeline, { startSeconds: NOW_SECONDS - uptimeSeconds, events });
  });

test("summary covers only the time since a recent start", async (testContext) => {
  const { page } = await openPageWithUptime(testContext, 300);
  assert.equal(
    await getSummaryText(page),
    "1 GPU, no trouble since 02:35:00 " +
      "The record begins at 02:35:00 (5 min ago), when gpuwarden started. Earlier events are unknown.",
  );
  assert.match(await page.title(), /no trouble since 02:35:00/);
});

test("incident counts cover only the time since a recent start", async (testContext) => {
  const { page } = await openPageWithUptime(testContext, 899, [createEvent(firstGpu, 30, "drift", "sm")]);
  assert.deepEqual(await getIncidentSummaries(page), ["Since 02:25:01: 1 drift"]);
  assert.match(await getSummaryText(page), /The record begins at 02:25:01/);
});

test("summary omits a start before the window", async (testContext) => {
  const { page } = await openPageWithUptime(testContext, 900);
  assert.equal(await getSummaryText(page), "1 GPU, nothing needs attention");
});

test("sparkline is hatched before a recent start", async (testContext) => {
  for (const [uptimeSeconds, expectedSize] of [
    [225, "75% 100%"],
    [900, "0% 100%"],
  ]) {
    const { page } = await openPageWithUptime(testContext, uptimeSeconds);
    const sparkline = page.locator(".sparklines svg").first();
    assert.equal(await sparkline.evaluate((element) => getComputedStyle(element).backgroundSize), expectedSize);
  }
});

test("summary reports the demo's start", async (testContext) => {
  const { page } = await openPage(testContext);
  assert.match(await getSummaryText(page), /The record begins at \d/);
});

test("sparkline outlines the span of repeated throttling without a fill", async (testContext) => {
  const event = createThrottlingEvent(firstGpu, 300, 254, "sw_thermal", repeatedEpisodes);
  const { page } = await openPageWithEvents(testContext, [event]);
  const getStyle = (path) => ({ width: path.getBBox().width, fill: getComputedStyle(path).fill });
  assert.deepEqual(await page.locator("path.intermittent").first().evaluate(getStyle), { width: 254, fill: "none" });
  assert.equal(await page.locator("path.incident").first().getAttribute("d"), "");
});

test("drift of a held setting is not a recent incident", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }, { events }) => {
    gpus.length = 1;
    Object.assign(gpus[0].clocks, { state: "held", holds: [{ owner: "job 42", scope: "clocks" }] });
    for (const clock of ["sm", "memory"]) gpus[0].clocks.settings[clock].held = true;
    for (const setting of ["sm", "memory", "power_limit"]) {
      events.push(createEvent(gpus[0], 5, "drift", "drifted", { setting }));
    }
  });
  assert.equal(await getText(page.locator(".events > p")), "Last 15 min: 1 drift");
});

test("sparkline label contains the value range within the window", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockHistory);
  assert.equal(
    await getText(locateSparklines(page, 0)),
    "SM 990–1980 MHz 9 min ago Util 0–100% 9 min ago Power 175–700 W 9 min ago 15 min ago now",
  );
});

test("sparkline path connects only contiguous points", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockHistory);
  await locateSparklines(page, 0).waitFor();
  const pathData = await locateSparklines(page, 0)
    .locator(".series")
    .evaluateAll((paths) => paths.map((path) => path.getAttribute("d")));
  // x is 0 to 900 seconds. y is 0 at the axis maximum and 100 at the value zero.
  assert.deepEqual(pathData, [
    "M300 0h0L315 50L325 50M345 25h0",
    "M300 0h0M325 75h0M345 100h0",
    "M300 0h0L315 50L325 50M345 75h0",
  ]);
});

test("sparkline highlights the interval of an incident", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockHistory);
  const highlightBounds = await locateSparklines(page, 0)
    .locator(".incident")
    .first()
    .evaluate((path) => ({ x: path.getBBox().x, width: path.getBBox().width }));
  assert.deepEqual(highlightBounds, { x: 310, width: 20 });
});

test("sparkline without history displays a placeholder", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockHistory);
  await locateSparklines(page, 0).waitFor();
  assert.equal(await getText(locateCard(page, 1).locator(".sparklines")), "SM – Util – Power – 15 min ago now");
});

test("history is fetched once per step", async (testContext) => {
  const { page, requestUrls } = await openMockedPage(testContext, () => {});
  const startMs = Date.now();
  await page.waitForRequest(/history$/);
  const elapsedMs = Date.now() - startMs;
  assert.ok(
    elapsedMs > MIN_HISTORY_FETCH_INTERVAL_MS,
    `history was fetched after ${elapsedMs} ms, expected more than ${MIN_HISTORY_FETCH_INTERVAL_MS} ms`,
  );
  assert.ok(requestUrls.filter((url) => url === STATUS_API_URL).length >= MIN_STATUS_REQUESTS_PER_STEP);
});

for (const [routeName, expectedTitle] of [
  ["events", "Events not loaded"],
  ["history", "History not loaded"],
]) {
  test(`failed ${routeName} request adds a warning to the summary`, async (testContext) => {
    const { page } = await openPageWithFailingRoute(testContext, routeName);
    await page.getByText(expectedTitle).waitFor();
    assert.equal(await isHeadlineOk(page), false);
  });

  test(`failed ${routeName} request does not hide current readings`, async (testContext) => {
    const { page } = await openPageWithFailingRoute(testContext, routeName);
    await page.getByText(expectedTitle).waitFor();
    assert.match(await getCardText(page, 0), /Utilisation \d+%/);
  });
}
