// Tests of the current-status display and the refresh loop.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, get } from "node:http";
import { test } from "node:test";
import axe from "axe-core";
import {
  BYTES_PER_GIB,
  createEvent,
  createFault,
  DEMO_GPU_COUNT,
  DEMO_URL,
  demoStatus,
  findOverflowingElements,
  findReading,
  getCardText,
  getSummaryText,
  getText,
  HERTZ_PER_MHZ,
  isHeadlineOk,
  LARGE_DRY_RUN_URL,
  locateCard,
  locateSetting,
  MOBILE_VIEWPORT,
  markLost,
  markUnreadable,
  NOW_SECONDS,
  openMockedPage,
  openPage,
  STATUS_API_URL,
  setDocumentHidden,
  setHealthStatus,
  waitForTextChange,
} from "./harness.js";

const POSITION_TOLERANCE_PX = 1;
const LARGE_DEMO_GPU_COUNT = 80;
const LARGE_DEMO_DRIFTED_GPU_COUNT = 10;
const HIDDEN_DURATION_MS = 60_000;
const MAX_DARK_CHANNEL_VALUE = 50;
const MIN_LIGHT_CHANNEL_VALUE = 200;
const PROXY_CREDENTIALS = "ops:secret";
/** HTML markup followed by a word that is wider than `MOBILE_VIEWPORT`. */
const MARKUP_STRING = `"'></script><img src=x onerror=alert(1)><b>${"W".repeat(80)}`;
/** Number of times that the page displays `MARKUP_STRING` after `mockMarkupStrings`. */
const MARKUP_OCCURRENCE_COUNT = 27;

/** Sets the SM clock's current reading and setting values, given in MHz. */
function setSmClock(gpu, { current, ...settingValues }) {
  findReading(gpu, "gpu_clock_current_hertz", { clock: "sm" }).value = current * HERTZ_PER_MHZ;
  for (const [name, value] of Object.entries(settingValues)) gpu.clocks.settings.sm[name] = value * HERTZ_PER_MHZ;
}

/** Asserts each marker's position. `expectedPercentages` maps a CSS class to a percentage of the axis width. */
async function assertMarkerPositions(setting, expectedPercentages) {
  const axisBox = await setting.locator(".axis").boundingBox();
  for (const [className, percentage] of Object.entries(expectedPercentages)) {
    const { x, width } = await setting.locator(`.${className}`).boundingBox();
    const actualX = { current: x + width, "supported-range": x }[className] ?? x + width / 2;
    const expectedX = axisBox.x + (axisBox.width * percentage) / 100;
    assert.ok(
      Math.abs(actualX - expectedX) <= POSITION_TOLERANCE_PX,
      `marker ${className} is at x=${actualX}, expected x=${expectedX}`,
    );
  }
}

test("demo GPUs have the Simulated badge", async (testContext) => {
  const { page } = await openPage(testContext);
  assert.equal(await page.locator("article .badge", { hasText: "Simulated" }).count(), DEMO_GPU_COUNT);
});

test("demo has warnings for exactly two GPUs", async (testContext) => {
  const { page } = await openPage(testContext);
  assert.match(await getSummaryText(page), /^2 of 8 GPUs need attention/);
  assert.deepEqual(await page.locator("article:is(.warning, .error) h2").allInnerTexts(), ["GPU 3", "GPU 5"]);
});

test("demo cards display each GPU's scenario", async (testContext) => {
  const { page } = await openPage(testContext);
  const expectedPatterns = [
    /100% .* 71\.0 GiB of 79\.6 GiB .* W of 700 W .* °C .* power limit research\/pretrain-0\/main 100% · 71\.0 GiB team=models/,
    /Not enforced Healthy/,
    /Healthy .* XID 31: .*inference-2-1.*inference-2-2/,
    /SM 1410 1410 1980 1980 .* Drifted: SM clock set to 1410 MHz, not 1980/,
    /Utilisation 0% .* idle/,
    /Degraded .* Thermal slowdown: .* high temperature\. \(sw_thermal; began .*\) What to do: check the hardware\./,
    /^GPU 6 Stalled .* Healthy .* Stalled workload: .* job 4206/,
    /Utilisation – .* MIG 1 · 4g\.40gb 22\.0 GiB of 39\.0 GiB serving\/inference-7-1.* MIG 3 · 1g\.10gb/,
  ];
  for (const [cardIndex, pattern] of expectedPatterns.entries())
    assert.match(await getCardText(page, cardIndex), pattern);
});

test("page refreshes the cards", async (testContext) => {
  const { page } = await openPage(testContext);
  await waitForTextChange(page, "gpu-cards");
});

test("page requests only the API routes", async (testContext) => {
  const { page, requestUrls } = await openPage(testContext);
  await waitForTextChange(page, "update-time");
  const expectedUrls = ["", "api/v1/events", "api/v1/gpus", "api/v1/history"].map((path) => DEMO_URL + path);
  assert.deepEqual(new Set(requestUrls), new Set(expectedUrls));
});

test("marker positions are proportional to their values", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    setSmClock(gpus[0], { min: 1000, max: 2000, current: 1200, applied: 1500, original: 1900, target: 1700 });
    setSmClock(gpus[1], { min: 1000, max: 2000, current: 500, applied: 1100, original: 2500, target: 2000 });
    setSmClock(gpus[2], { min: 900, max: 900, current: 900, applied: 900, original: 900, target: 900 });
    gpus[0].clocks.settings.power_limit.applied = 450;
  });
  assert.equal(await getText(locateSetting(page, 0, "sm")), "SM 1200 1500 1900 1700 1000 2000");
  for (const [cardIndex, key, expectedPercentages] of [
    [0, "sm", { "supported-range": 0, current: 20, applied: 50, original: 90, target: 70 }],
    [1, "sm", { "supported-range": 25, applied: 30, original: 100, target: 75 }],
    [2, "sm", { current: 100, applied: 100 }],
    [0, "power_limit", { applied: 50, target: 100 }],
  ]) {
    await assertMarkerPositions(locateSetting(page, cardIndex, key), expectedPercentages);
  }
});

test("power limit row is omitted if all its values are equal", async (testContext) => {
  const { page } = await openMockedPage(testContext, () => {});
  assert.equal(await locateSetting(page, 1, "sm").count(), 1);
  assert.equal(await locateSetting(page, 1, "power_limit").count(), 0);
});

test("markers with equal values do not overlap", async (testContext) => {
  const { page } = await openPage(testContext);
  const setting = locateSetting(page, 0, "sm");
  const targetBox = await setting.locator(".target").boundingBox();
  const appliedBox = await setting.locator(".applied").boundingBox();
  const originalBox = await setting.locator(".original").boundingBox();
  await assertMarkerPositions(setting, { target: 100, applied: 100, original: 100 });
  assert.ok(targetBox.y + targetBox.height <= appliedBox.y);
  assert.ok(appliedBox.y + appliedBox.height <= originalBox.y);
});

/** Sets all setting values to null. GPU 0 has no readings; GPU 1 is an AMD GPU with two readings. */
function mockMissingReadings({ gpus }) {
  const nullSetting = Object.fromEntries(Object.keys(gpus[0].clocks.settings.sm).map((name) => [name, null]));
  for (const gpu of gpus) gpu.clocks.settings = { sm: nullSetting, memory: nullSetting, power_limit: nullSetting };
  gpus[0].readings = [];
  Object.assign(gpus[1], { vendor: "amd", index: 0 });
  gpus[1].readings = [
    { metric: "gpu_clock_current_hertz", clock: "sm", value: 1700 * HERTZ_PER_MHZ },
    { metric: "gpu_temperature_celsius", sensor: "hotspot", value: 61 },
  ];
}

test("missing value is displayed as a placeholder", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockMissingReadings);
  assert.equal(await getText(locateCard(page, 0).locator(".stats")), "Utilisation – Memory – Power – Temp –");
  assert.match(await getCardText(page, 1), /^AMD GPU 0 .* SM 1700 – – – – – .* Hotspot 61 °C/);
});

test("missing value has no marker", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockMissingReadings);
  assert.equal(await locateCard(page, 0).locator("table").count(), 0);
  assert.equal(await locateCard(page, 1).locator(".axis > *").count(), 1);
});

/** Mocks a contested GPU 0, an external lock on GPU 1 and a hold on the drifted GPU 3. */
function mockEnforcementStates({ gpus }) {
  Object.assign(gpus[0].clocks, { state: "contested", reason: "corrected too often" });
  Object.assign(gpus[1].clocks.settings.sm, { drift: "foreign_lock", source: "written" });
  Object.assign(gpus[3].clocks, { state: "held", reason: "by gpuwarden run" });
  gpus[3].clocks.settings.sm.held = true;
}

test("enforcement state is displayed with its reason", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockEnforcementStates);
  assert.match(await getCardText(page, 0), /Contested: corrected too often/);
  assert.match(await getCardText(page, 1), /foreign lock .* not read back/);
  assert.match(await getCardText(page, 3), /Held: by gpuwarden run/);
});

test("held GPU is not counted as a problem", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockEnforcementStates);
  assert.match(await getSummaryText(page), /^3 of 8 GPUs need attention Contested GPU 0 Drifted GPU 1 /);
});

test("hold without an owner has a complete description", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    Object.assign(gpus[0].clocks, { state: "held", holds: [{ owner: "", scope: "all" }] });
  });
  assert.match(await getCardText(page, 0), /Hold: on every setting, with no owner/);
});

/** Mocks one GPU at 34 °C with `utilization`, whose only active clock event reasons are `activeReasons`. */
function mockClockReasons(gpus, utilization, activeReasons) {
  gpus.length = 1;
  gpus[0].readings = [
    { metric: "gpu_utilization_ratio", value: utilization },
    { metric: "gpu_temperature_celsius", sensor: "gpu", value: 34 },
    ...activeReasons.map((reason) => ({ metric: "gpu_clock_event_active", reason, value: 1 })),
  ];
}

test("thermal reason of an idle, healthy GPU is not displayed", async (testContext) => {
  for (const reasons of [["idle", "sw_thermal"], ["sw_thermal"]]) {
    const { page } = await openMockedPage(testContext, ({ gpus }) => mockClockReasons(gpus, 0, reasons));
    assert.doesNotMatch(await getCardText(page, 0), /heat|thermal/);
    assert.equal(await isHeadlineOk(page), true);
  }
});

test("hardware slowdown is displayed only by its specific reason", async (testContext) => {
  for (const utilization of [0, 1]) {
    const { page } = await openMockedPage(testContext, ({ gpus }) => {
      mockClockReasons(gpus, utilization, ["hw_slowdown", "hw_power_brake"]);
      setHealthStatus(gpus[0], "degraded", createFault("power_brake", "degraded"));
    });
    assert.equal(await getText(page.locator(".notices li", { hasText: "Clock limit" })), "Clock limit: power brake");
  }
});

test("stalled workload is reported, but not as a problem of the GPU", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    gpus.length = 2;
    gpus[1].stalled = true;
  });
  assert.equal(await getSummaryText(page), "A workload is stalled on 1 of 2 GPUs Stalled workload GPU 1");
  assert.match(
    await getCardText(page, 1),
    /^GPU 1 Stalled .* Healthy .* Stalled workload: a kernel is running with no memory/,
  );
  assert.equal(await page.locator(".warning, .error").count(), 0);
});

test("container without a pod is displayed by its ID", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    gpus[0].allocations = [{ container: "3f2a9c1b77de", memory_bytes: BYTES_PER_GIB }];
    gpus[0].readings = [{ metric: "gpu_workload_utilization_ratio", container: "3f2a9c1b77de", value: 0.5 }];
  });
  assert.equal(await getText(locateCard(page, 0).locator(".workloads")), "container 3f2a9c1b77de 50% · 1.0 GiB");
});

/** Mocks a degraded GPU 0, a failed GPU 1 with two faults, and a healthy GPU 2. */
function mockFaults({ gpus }) {
  const linkFault = createFault("pcie_link_degraded", "degraded", { detail: "lanes: 8, not 16" });
  const unrecognizedFault = createFault("unrecognized_fault", "failed", { since_unix_seconds: NOW_SECONDS - 11000 });
  gpus.length = 3;
  setHealthStatus(gpus[0], "degraded", linkFault);
  setHealthStatus(gpus[1], "failed", linkFault, unrecognizedFault);
}

test("fault notice contains all fields of the fault", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockFaults);
  assert.match(await getText(page.locator("article.warning")), /^GPU 0 .* Degraded .* \(lanes: 8, not 16\)/);
  assert.match(
    await getText(page.locator("article.error")),
    /^GPU 1 .* Failed .* fault: The GPU is unhealthy\. \(XID 1; began 3 h ago\) What to do: reset the GPU\./,
  );
});

test("faults are sorted by descending severity", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockFaults);
  assert.equal(
    await getSummaryText(page),
    "2 of 3 GPUs need attention Unrecognized fault GPU 1 PCIe link degraded GPU 0 GPU 1",
  );
  assert.match(await getCardText(page, 1), /Unrecognized fault: .* PCIe link degraded: /);
});

test("page does not derive faults from readings", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    gpus.length = 1;
    gpus[0].xids = [{ xid: 79, count: 2, last_unix_seconds: NOW_SECONDS - 130 }];
    gpus[0].recovery_action = "node_reboot";
    findReading(gpus[0], "gpu_ecc_errors_total", { severity: "uncorrectable" }).value = 1;
    findReading(gpus[0], "gpu_pcie_link_width").value = 8;
    findReading(gpus[0], "gpu_clock_event_active", { reason: "hw_thermal" }).value = 1;
  });
  assert.equal(await getSummaryText(page), "1 GPU, nothing needs attention");
  assert.match(await getCardText(page, 0), /XID 79: 2 times, 2 min ago/);
});

test("headline is ok only if every health state is ok", async (testContext) => {
  for (const [modifyGpu, expectedOkCount] of [
    [(gpu) => gpu, 1],
    [(gpu) => setHealthStatus(gpu, "degraded", createFault("power_brake", "degraded")), 0],
    [(gpu) => setHealthStatus(gpu, "failed", createFault("remap_failed", "failed")), 0],
    [(gpu) => markUnreadable(gpu, "up", "no readings"), 0],
    [(gpu) => markUnreadable(gpu, "asleep", "runtime suspended"), 0],
    [(gpu) => setHealthStatus(gpu, "unrecognized_state"), 0],
  ]) {
    const { page } = await openMockedPage(testContext, ({ gpus }) => {
      gpus.length = 2;
      modifyGpu(gpus[1]);
    });
    const okCount = await page.locator("#summary .ok").count();
    assert.equal(
      okCount,
      expectedOkCount,
      `found ${okCount} .ok elements after ${modifyGpu}, expected ${expectedOkCount}`,
    );
  }
});

test("setting below its default is ok only if the policy sets it", async (testContext) => {
  const createHold = (scope) => ({ state: "held", holds: [{ owner: "job 42", scope }] });
  const driftedSetting = { target: 700, drift: "changed" };
  const heldSetting = { ...driftedSetting, held: true };
  for (const [settingOverrides, enforcementOverrides, expectedSummary, expectedNotice] of [
    [{}, {}, /needs attention Below default GPU 0$/, /Power limit set to 450 W, not 700, and no rule asks for that/],
    [{ target_is_from_rule: true }, {}, /nothing needs/, /Healthy/],
    [
      {},
      { cap_watts: 450, cap_end_unix_seconds: NOW_SECONDS + 1800 },
      /nothing needs/,
      /Power cap: 450 W, ends in 30 min/,
    ],
    [{}, { cap_watts: 560 }, /needs attention Below default/, /Power cap: 560 W/],
    [
      heldSetting,
      createHold("power"),
      /^1 of 1 GPU is held below default/,
      /Hold: on the power limit, by job 42 .* under a hold/,
    ],
    [driftedSetting, createHold("clocks"), /needs attention Drifted/, /Hold: on the clocks, by job 42/],
    [{ target: 400, drift: "changed" }, { ...createHold("all"), cap_watts: 400 }, /needs attention Drifted/, /not 400/],
  ]) {
    const { page } = await openMockedPage(testContext, ({ gpus }) => {
      gpus.length = 1;
      Object.assign(gpus[0].clocks, enforcementOverrides);
      Object.assign(
        gpus[0].clocks.settings.power_limit,
        { applied: 450, original: 450, target: 450 },
        settingOverrides,
      );
    });
    assert.match(await getSummaryText(page), expectedSummary);
    assert.match(await getCardText(page, 0), expectedNotice);
    assert.equal(await isHeadlineOk(page), expectedSummary.source === "nothing needs");
  }
});

/** Mocks one GPU whose `reason` repeats the validation error in `refused`. */
function mockRejectedRule({ gpus }) {
  gpus.length = 1;
  Object.assign(gpus[0].clocks, { state: "unsupported", reason: "sm: too high", refused: ["sm: too high"] });
}

test("rejected rule is counted as a problem", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockRejectedRule);
  assert.equal(await getSummaryText(page), "1 of 1 GPU needs attention Rule refused GPU 0");
});

test("rejected rule has exactly one notice", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockRejectedRule);
  const noticeTexts = await page.locator(".notices li", { hasText: "too high" }).allInnerTexts();
  assert.deepEqual(noticeTexts, ["Rule refused: sm: too high"]);
});

test("job memory is displayed per MIG instance", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    const job = { job_id: "42", user: "ada", account: "physics", partition: "long" };
    gpus[7].readings = [{ metric: "gpu_workload_memory_used_bytes", job_id: "42", value: 35 * BYTES_PER_GIB }];
    gpus[7].allocations = [
      { ...job, mig_instance: 1, memory_bytes: 30 * BYTES_PER_GIB },
      { ...job, mig_instance: 2, memory_bytes: 5 * BYTES_PER_GIB },
      { job_id: "43", mig_instance: 3, memory_bytes: null },
    ];
    gpus[7].unowned_memory_bytes = null;
  });
  assert.equal(
    await getText(locateCard(page, 7).locator(".workloads")),
    "MIG 1 · 4g.40gb job 42 · ada, physics, long 30.0 GiB MIG 2 · 2g.20gb job 42 · ada, physics, long 5.0 GiB " +
      "MIG 3 · 1g.10gb job 43",
  );
});

test("unowned memory is displayed only if it is non-zero", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    gpus[0].unowned_memory_bytes = null;
    gpus[1].unowned_memory_bytes = 0;
    gpus[7].unowned_memory_bytes = BYTES_PER_GIB / 32;
  });
  assert.match(await getText(locateCard(page, 7).locator(".workloads")), / Belongs to no workload 32 MiB$/);
  assert.equal(await locateCard(page, 7).locator(".unowned-memory").count(), 1);
  for (const cardIndex of [0, 1]) assert.equal(await locateCard(page, cardIndex).locator(".unowned-memory").count(), 0);
});

/** Mocks a lost GPU 0, a suspended GPU 1, and a GPU 2 with a read error. */
function mockUnavailableGpus({ gpus }) {
  gpus.length = 3;
  markLost(gpus[0]);
  markUnreadable(gpus[1], "asleep", "runtime suspended");
  markUnreadable(gpus[2], "down", "permission denied");
}

test("unavailable GPU is counted as a problem unless it is suspended", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockUnavailableGpus);
  assert.equal(await getSummaryText(page), "2 of 3 GPUs need attention Lost GPU 0 Not read GPU 2");
});

test("unavailable GPU displays the reason instead of readings", async (testContext) => {
  const { page } = await openMockedPage(testContext, mockUnavailableGpus);
  assert.match(await getCardText(page, 0), /Down Failed .* Lost: .* reset the GPU\. research\/pretrain-0/);
  assert.match(await getCardText(page, 1), /Asleep Health unknown .* Not read: runtime suspended/);
  assert.match(await getCardText(page, 2), /Down Health unknown .* Not read: permission denied/);
  assert.equal(await page.locator("table, .stats").count(), 0);
});

test("summary distinguishes the node states", async (testContext) => {
  const [healthyGpu] = demoStatus.gpus;
  const backends = [{ name: "amd", up: false, reason: "no driver" }];
  const detachedGpu = markUnreadable(structuredClone(demoStatus.gpus[0]), "down", "detached");
  const suspendedGpu = markUnreadable(structuredClone(demoStatus.gpus[1]), "asleep", "runtime suspended");
  const lostGpu = markLost(structuredClone(demoStatus.gpus[1]));
  for (const [statusOverrides, expectedSummary] of [
    [{ gpus: demoStatus.gpus.slice(0, 3) }, /^3 GPUs, nothing needs attention$/],
    [{ gpus: [], ready: false }, /^Waiting for the first poll$/],
    [{ gpus: [healthyGpu], ready: false }, /^Waiting for the first poll$/],
    [{ gpus: [healthyGpu], config_error: "invalid sm" }, /^The node needs attention Config refused: invalid sm$/],
    [{ gpus: [healthyGpu], kubelet: "down" }, /^The node needs attention Kubelet down: /],
    [{ gpus: [healthyGpu], kubelet: "up" }, /^1 GPU, nothing needs attention$/],
    [{ gpus: [], backends, message: "no GPUs found (amd: no driver)" }, /^No GPUs .*\(amd: no driver\)$/],
    [{ gpus: [healthyGpu], backends }, /^The node needs attention AMD backend down: no driver$/],
    [{ gpus: [detachedGpu], backends, detached: true }, /^Detached .*gpuwarden attach” is run\.$/],
    [{ gpus: [detachedGpu, lostGpu], backends, detached: true }, /^Detached .* Lost GPU 1$/],
    [{ gpus: [healthyGpu, suspendedGpu] }, /^The health of 1 of 2 GPUs is unknown$/],
  ]) {
    const { page } = await openMockedPage(testContext, (status) => Object.assign(status, statusOverrides));
    assert.match(await getSummaryText(page), expectedSummary);
    const isOk = await isHeadlineOk(page);
    assert.equal(
      isOk,
      expectedSummary.source.includes("nothing needs"),
      `isOk is ${isOk} for summary ${expectedSummary}`,
    );
  }
});

/** Sets every free-text API field to `MARKUP_STRING`. */
function mockMarkupStrings(status, { events }) {
  const [gpu, lostGpu] = status.gpus;
  Object.assign(status, {
    version: MARKUP_STRING,
    node: MARKUP_STRING,
    config_error: MARKUP_STRING,
    backends: [{ name: "amd", up: false, reason: MARKUP_STRING }],
  });
  Object.assign(gpu, { name: MARKUP_STRING, uuid: MARKUP_STRING, mig: [{ id: 1, profile: MARKUP_STRING }] });
  Object.assign(gpu.clocks, {
    state: "failed",
    reason: MARKUP_STRING,
    resolved: [MARKUP_STRING],
    planned_writes: [MARKUP_STRING],
    refused: [`sm: ${MARKUP_STRING}`],
    holds: [{ owner: MARKUP_STRING, scope: "all" }],
  });
  const labels = ["namespace", "pod", "container", "job_id", "user", "account", "partition"];
  gpu.allocations = [Object.fromEntries(labels.map((label) => [label, MARKUP_STRING]))];
  gpu.allocations[0].labels = { [MARKUP_STRING]: MARKUP_STRING };
  events.push(createEvent(gpu, 5, "drift", MARKUP_STRING), createEvent(null, 5, "reload_refused", MARKUP_STRING));
  markLost(lostGpu, { meaning: MARKUP_STRING, detail: MARKUP_STRING, advice: MARKUP_STRING });
  lostGpu.verdict.unread = MARKUP_STRING;
}

/** Opens the page with `mockMarkupStrings` in `MOBILE_VIEWPORT`, and expands the details of GPU 0. */
async function openPageWithMarkupStrings(testContext) {
  const { page } = await openMockedPage(testContext, mockMarkupStrings, { viewport: MOBILE_VIEWPORT });
  await locateCard(page, 0).locator("summary").click();
  return page;
}

test("markup in API strings is rendered as text", async (testContext) => {
  const page = await openPageWithMarkupStrings(testContext);
  assert.equal((await page.locator("body").innerText()).split(MARKUP_STRING).length - 1, MARKUP_OCCURRENCE_COUNT);
  assert.equal(await page.locator("img, b").count(), 0);
});

test("long API strings do not overflow", async (testContext) => {
  const page = await openPageWithMarkupStrings(testContext);
  assert.deepEqual(await findOverflowingElements(page), []);
});

test("link resolves a UUID that contains markup", async (testContext) => {
  const page = await openPageWithMarkupStrings(testContext);
  await page.locator("#summary a", { hasText: "GPU 0" }).first().click();
  assert.equal(await getText(page.locator(".link-target h2")), "GPU 0");
});

/** Marks GPU 0 as lost, removes GPU 1 and waits for the refresh. Each later card's index decreases by one. */
async function changePrecedingCards(page, status) {
  markLost(status.gpus[0]);
  status.gpus.splice(1, 1);
  await page.waitForSelector("#summary :text-is('Lost')");
}

/** Opens the page in `MOBILE_VIEWPORT`, and expands the details of GPU 4 with a click, which also focuses them. */
async function openPageWithExpandedDetails(testContext) {
  const { page, status } = await openMockedPage(testContext, () => {}, { viewport: MOBILE_VIEWPORT });
  const details = await locateCard(page, 4).locator("details").elementHandle();
  await locateCard(page, 4).locator("summary").click();
  return { page, status, details };
}

test("refresh preserves the scroll position", async (testContext) => {
  const { page, status } = await openPageWithExpandedDetails(testContext);
  await locateCard(page, 4).evaluate((element) => element.scrollIntoView({ block: "start" }));
  await page.evaluate(() => scrollBy(0, 20));
  const initialBox = await locateCard(page, 4).boundingBox();
  await changePrecedingCards(page, status);
  const offsetPx = (await locateCard(page, 3).boundingBox()).y - initialBox.y;
  assert.ok(
    Math.abs(offsetPx) <= POSITION_TOLERANCE_PX,
    `card of GPU 4 moved by ${offsetPx} px, expected at most ${POSITION_TOLERANCE_PX} px`,
  );
});

test("refresh preserves the text selection", async (testContext) => {
  const { page, status } = await openPageWithExpandedDetails(testContext);
  await locateCard(page, 4)
    .locator("dd", { hasText: "GPU-" })
    .evaluate((element) => getSelection().selectAllChildren(element));
  await changePrecedingCards(page, status);
  assert.equal(await page.evaluate(() => getSelection().toString()), demoStatus.gpus[4].uuid);
});

test("refresh preserves the focus", async (testContext) => {
  const { page, status, details } = await openPageWithExpandedDetails(testContext);
  await changePrecedingCards(page, status);
  assert.ok(await details.evaluate((element) => element.contains(document.activeElement)));
});

test("refresh preserves expanded details", async (testContext) => {
  const { page, status, details } = await openPageWithExpandedDetails(testContext);
  await changePrecedingCards(page, status);
  assert.ok(await details.evaluate((element) => element.isConnected && element.open));
});

/**
 * Opens the page with `initialResponse` as the response of `api/v1/gpus`. The returned `setResponse`
 * replaces that response; `null` aborts the request.
 */
async function openPageWithStatusResponse(testContext, initialResponse) {
  let response = initialResponse;
  const { page } = await openPage(testContext, {
    allowFailedRequests: true,
    routeHandlers: { gpus: (route) => (response ? route.fulfill(response) : route.abort()) },
  });
  const setResponse = (newResponse) => {
    response = newResponse;
  };
  return { page, alert: page.getByRole("alert").locator("p"), setResponse };
}

test("failed initial request displays the no-data alert", async (testContext) => {
  const { alert } = await openPageWithStatusResponse(testContext, { status: 502 });
  assert.match(await getText(alert), /^No data\. A proxy cannot reach gpuwarden \(HTTP 502\)/);
});

test("stale-data alert describes the fetch error", async (testContext) => {
  for (const [errorResponse, expectedMessage] of [
    [null, /cannot be reached\. It may have stopped/],
    [{ status: 401 }, /Access was refused/],
    [{ body: "<p>a proxy's login page" }, /Something other than gpuwarden answered/],
    [{ json: { error: "sign in" } }, /Something other than gpuwarden answered/],
  ]) {
    const { page, alert, setResponse } = await openPageWithStatusResponse(testContext, { json: demoStatus });
    setResponse(errorResponse);
    assert.match(await getText(alert), /^Stale data from .*\d/);
    assert.match(await getText(alert), expectedMessage);
    await page.close();
  }
});

test("stale-data alert is within the viewport", async (testContext) => {
  const { page, alert, setResponse } = await openPageWithStatusResponse(testContext, { json: demoStatus });
  setResponse(null);
  assert.ok((await alert.boundingBox()).y < page.viewportSize().height);
});

test("failed refresh retains the previous data as stale", async (testContext) => {
  const { page, alert, setResponse } = await openPageWithStatusResponse(testContext, { json: demoStatus });
  setResponse({ json: { error: "sign in" } });
  await alert.waitFor();
  assert.match(await getSummaryText(page), /^Last known: /);
  assert.equal(await page.title(), `${demoStatus.node} · Stale data · gpuwarden`);
  assert.equal(await page.locator("article").count(), DEMO_GPU_COUNT);
});

test("successful refresh removes the alert", async (testContext) => {
  const { alert, setResponse } = await openPageWithStatusResponse(testContext, { status: 502 });
  setResponse({ json: demoStatus });
  await alert.waitFor({ state: "detached" });
  setResponse(null);
  await alert.waitFor();
  setResponse({ json: demoStatus });
  await alert.waitFor({ state: "detached" });
});

test("refresh times out after 8 s", async (testContext) => {
  const { page } = await openPage(testContext);
  await page.route(STATUS_API_URL, () => {});
  await page.waitForSelector("#stale-alert :text('Stale data')");
  assert.match(await getText(page.getByRole("alert")), /did not answer within 8 s/);
});

test("polling pauses while the document is hidden", async (testContext) => {
  const { page, requestUrls } = await openPage(testContext, { useFakeClock: true });
  await setDocumentHidden(page, true);
  const initialRequestCount = requestUrls.length;
  await page.clock.runFor(HIDDEN_DURATION_MS);
  assert.equal(requestUrls.length, initialRequestCount);
});

test("polling resumes when the document becomes visible", async (testContext) => {
  const { page } = await openPage(testContext, { useFakeClock: true });
  await setDocumentHidden(page, true);
  await page.clock.runFor(HIDDEN_DURATION_MS);
  await Promise.all([page.waitForRequest(STATUS_API_URL), setDocumentHidden(page, false)]);
});

/** Starts a reverse proxy that serves the demo at /node/7 with basic authentication. Returns its port. */
async function startReverseProxy() {
  const proxy = createServer((request, response) => {
    const pathMatch = request.url.match(/^\/node\/7(?:\/(.*))?$/);
    if (request.headers.authorization !== `Basic ${btoa(PROXY_CREDENTIALS)}`) {
      response.writeHead(401, { "www-authenticate": 'Basic realm="test"' }).end();
    } else if (pathMatch) {
      get(DEMO_URL + (pathMatch[1] ?? ""), (upstreamResponse) =>
        upstreamResponse.pipe(response.writeHead(upstreamResponse.statusCode, upstreamResponse.headers)),
      );
    } else {
      response.writeHead(request.url === "/favicon.ico" ? 204 : 404).end();
    }
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  // The proxy is unreferenced instead of closed, because closing it would fail the requests of open pages.
  proxy.unref();
  return proxy.address().port;
}

test("page is usable behind an authenticating proxy with a path prefix", async (testContext) => {
  const proxyPort = await startReverseProxy();
  for (const [pathPrefix, linkName, expectedBody] of [
    ["/node/7/", "Metrics", /gpu_up\{/],
    ["/node/7", "JSON", /"gpus":/],
  ]) {
    const { page } = await openPage(testContext, {
      url: `http://${PROXY_CREDENTIALS}@127.0.0.1:${proxyPort}${pathPrefix}`,
    });
    assert.equal(await page.locator("article").count(), DEMO_GPU_COUNT);
    await page.getByRole("searchbox").fill("3");
    assert.match(page.url(), /\?q=3$/);
    const responsePromise = page.waitForResponse((response) => response.request().isNavigationRequest());
    await page.getByRole("link", { name: linkName }).click();
    assert.match(await (await responsePromise).text(), expectedBody);
  }
});

/** Opens the 80-GPU dry run in `MOBILE_VIEWPORT`, and waits until the summary lists all drifted GPUs. */
async function openLargeDryRun(testContext) {
  const { page } = await openPage(testContext, { url: LARGE_DRY_RUN_URL, viewport: MOBILE_VIEWPORT });
  const driftedGpuLinks = page.locator("#summary li", { hasText: "Drifted" }).getByRole("link");
  await driftedGpuLinks.nth(LARGE_DEMO_DRIFTED_GPU_COUNT - 1).waitFor();
  return { page, driftedGpuLinks };
}

test("80 cards do not overflow a mobile viewport", async (testContext) => {
  const { page } = await openLargeDryRun(testContext);
  assert.equal(await page.locator("article").count(), LARGE_DEMO_GPU_COUNT);
  assert.deepEqual(await findOverflowingElements(page), []);
});

test("summary links to each drifted GPU", async (testContext) => {
  const { page, driftedGpuLinks } = await openLargeDryRun(testContext);
  await driftedGpuLinks.last().click();
  assert.equal(await getText(page.locator(".link-target h2")), "GPU 75");
});

test("dry run displays what enforcement would do", async (testContext) => {
  const { page } = await openLargeDryRun(testContext);
  assert.match(await getCardText(page, 75), /^GPU 75 .* Dry run: would reset application clocks/);
  assert.match(await getCardText(page, 7), /Not enforceable: the GPU is in MIG mode/);
});

/** Mocks GPU and node events, and elements of every severity. */
function mockAllSeverities({ gpus }, { events }) {
  events.push(...[9, 8, 7, 6].map((ageSeconds) => createEvent(gpus[0], ageSeconds, "drift", "sm drifted")));
  events.push(createEvent(null, 5, "reload", "the policy was reloaded"));
  gpus[0].clocks.state = "in_policy";
  markLost(gpus[1]);
}

for (const colorScheme of ["light", "dark"]) {
  test(`${colorScheme} scheme has a ${colorScheme} background`, async (testContext) => {
    const { page } = await openPage(testContext, { colorScheme });
    const backgroundColor = await page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const channelValues = backgroundColor.match(/\d+/g).map(Number);
    const matchesScheme = (value) =>
      colorScheme === "dark" ? value < MAX_DARK_CHANNEL_VALUE : value > MIN_LIGHT_CHANNEL_VALUE;
    assert.ok(
      channelValues.every(matchesScheme),
      `background-color is ${backgroundColor}, expected a ${colorScheme} color`,
    );
  });

  test(`${colorScheme} scheme has no axe accessibility violations`, async (testContext) => {
    const { page } = await openMockedPage(testContext, mockAllSeverities, { colorScheme });
    await page.evaluate(axe.source);
    const { violations } = await page.evaluate("axe.run()");
    assert.deepEqual(
      violations.map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`),
      [],
    );
  });
}
