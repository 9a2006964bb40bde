// Tests that no stale value is displayed as current, and that recovery from an outage raises no warning.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  createFault,
  createThrottlingEvent,
  DEMO_URL,
  getCardText,
  getEventRows,
  getSummaryText,
  getText,
  HERTZ_PER_MHZ,
  isHeadlineOk,
  locateCard,
  markLost,
  NOW_SECONDS,
  openMockedPage,
  setDocumentHidden,
  setHealthStatus,
  waitForTextChange,
} from "./harness.js";

const HIDDEN_DURATION_MS = 60_000;
const API_ROUTE_PATTERN = `${DEMO_URL}api/v1/*`;

/** Mocks one GPU whose only history point is `ageSeconds` old. */
function mockLastPoint({ gpus }, { history }, ageSeconds) {
  gpus.length = 1;
  history.push({ uuid: gpus[0].uuid, points: [[NOW_SECONDS - ageSeconds, 1980 * HERTZ_PER_MHZ, 1, 700]] });
}

const getSparklineText = (page) => getText(page.locator(".sparklines", { hasText: "MHz" }));

/** Opens the page with one healthy GPU whose reading group `group` was read `ageSeconds` ago. */
const openPageWithReadingAge = (testContext, group, ageSeconds, gpuOverrides) =>
  openMockedPage(testContext, ({ gpus }) => {
    gpus.length = 1;
    Object.assign(gpus[0], gpuOverrides).read_unix_seconds[group] = NOW_SECONDS - ageSeconds;
  });

/** Opens the page with one healthy GPU, and waits until the history is loaded. */
async function openHealthyPage(testContext) {
  const mockNode = (status, timeline) => mockLastPoint(status, timeline, 5);
  const { page } = await openMockedPage(testContext, mockNode, { allowFailedRequests: true });
  await getSparklineText(page);
  return page;
}

/** Starts to record each distinct text of the summary, and returns a function that lists the texts. */
async function recordSummaryTexts(page) {
  const texts = await page.evaluateHandle(() => {
    const summary = document.getElementById("summary");
    const texts = new Set([summary.textContent]);
    const options = { subtree: true, childList: true, characterData: true };
    new MutationObserver(() => texts.add(summary.textContent)).observe(summary, options);
    return texts;
  });
  return () => texts.evaluate((texts) => [...texts]);
}

test("workloads of a lost GPU are marked as last known, without usage", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => markLost(gpus[6]));
  assert.equal(await getText(locateCard(page, 6).locator(".workloads")), "job 4206 · demo, physics, gpu last known");
});

test("sparklines of a lost GPU display their age", async (testContext) => {
  const { page } = await openMockedPage(testContext, (status, timeline) => {
    mockLastPoint(status, timeline, 12);
    markLost(status.gpus[0]);
  });
  assert.match(await getSparklineText(page), /^SM 1980 MHz 12 s ago Util 100% 12 s ago Power 700 W 12 s ago/);
});

test("sparkline displays its age only if its own values have stopped", async (testContext) => {
  const { page } = await openMockedPage(testContext, (status, timeline) => {
    mockLastPoint(status, timeline, 200);
    timeline.history[0].points.push([NOW_SECONDS - 27, 1980 * HERTZ_PER_MHZ, null, 700]);
  });
  assert.equal(await getSparklineText(page), "SM 1980 MHz Util 100% 3 min ago Power 700 W 15 min ago now");
});

test("late activity readings display their age", async (testContext) => {
  const { page } = await openPageWithReadingAge(testContext, "activity", 6);
  assert.match(await getText(page.locator(".stale-readings")), /Readings are late: last read 6 s ago/);
  assert.equal(await getSummaryText(page), "The readings of 1 of 1 GPU are late Readings are late GPU 0");
  assert.equal(await page.locator(".ok:not(.badge), .warning").count(), 0);
});

test("old workload readings display their age", async (testContext) => {
  const { page } = await openPageWithReadingAge(testContext, "workloads", 45);
  assert.match(await getText(page.locator(".workloads")), /71\.0 GiB .*Workloads last read 45 s ago$/);
});

test("stall from an old profiling window displays its age", async (testContext) => {
  const { page } = await openPageWithReadingAge(testContext, "profiling", 100, { stalled: true });
  assert.match(await getCardText(page, 0), /Stalled workload: 1 min ago, a kernel was running/);
});

test("readings within their polling interval display no age", async (testContext) => {
  for (const [group, ageSeconds] of Object.entries({ activity: 2, workloads: 20, profiling: 20 })) {
    const { page } = await openPageWithReadingAge(testContext, group, ageSeconds, { stalled: true });
    assert.doesNotMatch(await getCardText(page, 0), /last read|was running/);
  }
});

test("throttling is not displayed as ongoing after the events request fails", async (testContext) => {
  const mockThrottling = ({ gpus }, { events }) => {
    setHealthStatus(gpus[0], "degraded", createFault("thermal_slowdown", "degraded"));
    events.push(createThrottlingEvent(gpus[0], 60, 58, "sw_thermal", { ongoing: true }));
  };
  const { page } = await openMockedPage(testContext, mockThrottling, { allowFailedRequests: true });
  await page.route(`${DEMO_URL}api/v1/events`, (route) => route.fulfill({ status: 500 }));
  await page.getByText("Events not loaded").waitFor();
  assert.deepEqual(await getEventRows(page), ["02:39:00 to 02:39:58 · 2 s ago sw_thermal, for 58 s"]);
});

test("data of a hidden tab is marked as stale until the next refresh", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => gpus.splice(1), { useFakeClock: true });
  await setDocumentHidden(page, true);
  await page.clock.runFor(HIDDEN_DURATION_MS);
  assert.equal(await getSummaryText(page), "Last known: 1 GPU, nothing needs attention");
  assert.match(await page.title(), /Stale data/);
  assert.equal(await getText(page.locator("#stale-alert")), "");
  await setDocumentHidden(page, false);
  await page.locator("#summary h2.ok").waitFor();
});

test("recovery from an outage displays no warning", async (testContext) => {
  const page = await openHealthyPage(testContext);
  // The outage starts with a history request, whose result is otherwise kept for a whole step.
  let isDown = false;
  await page.route(API_ROUTE_PATTERN, (route) => {
    isDown ||= route.request().url().endsWith("history");
    return isDown ? route.abort() : route.fallback();
  });
  await page.getByRole("alert").locator("p").waitFor();
  const listSummaryTexts = await recordSummaryTexts(page);
  await page.unroute(API_ROUTE_PATTERN);
  await page.locator("#summary h2.ok").waitFor();
  await waitForTextChange(page, "update-time");
  assert.deepEqual(await listSummaryTexts(), [
    "Last known: 1 GPU, nothing needs attention",
    "1 GPU, nothing needs attention",
  ]);
  assert.equal(await getText(page.locator("#stale-alert")), "");
});

for (const routeName of ["events", "history"]) {
  test(`one failed ${routeName} request displays no warning`, async (testContext) => {
    const page = await openHealthyPage(testContext);
    const listSummaryTexts = await recordSummaryTexts(page);
    const url = `${DEMO_URL}api/v1/${routeName}`;
    await page.route(url, (route) => route.abort(), { times: 1 });
    await page.waitForResponse(url);
    assert.deepEqual(await listSummaryTexts(), ["1 GPU, nothing needs attention"]);
    assert.equal(await isHeadlineOk(page), true);
  });
}
