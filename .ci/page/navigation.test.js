// Tests of the node name, the filter and fragment links to GPUs.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  DEMO_GPU_COUNT,
  DEMO_URL,
  demoStatus,
  getSummaryText,
  getText,
  LARGE_DRY_RUN_URL,
  locateCard,
  MOBILE_VIEWPORT,
  openMockedPage,
  openPage,
  waitForTextChange,
} from "./harness.js";

const MAX_TOP_OFFSET_PX = 20;

const getDisplayedGpuIndices = async (page) =>
  (await page.locator("article h2").allInnerTexts()).map((label) => Number(label.replace("GPU ", "")));
const isAtViewportTop = async (locator) => Math.abs((await locator.boundingBox()).y) < MAX_TOP_OFFSET_PX;

/** Filters by "serving", which matches GPUs 2 and 7, then clicks the summary's link to GPU 3. */
async function followLinkToFilteredOutGpu(page) {
  await page.getByRole("searchbox").fill("serving");
  await page.locator("#summary").getByRole("link", { name: "GPU 3" }).first().click();
  await page.locator(".link-target").waitFor();
}

test("heading contains the node name", async (testContext) => {
  const { page } = await openPage(testContext);
  assert.ok(demoStatus.node);
  assert.equal(await getText(page.locator("h1")), demoStatus.node);
});

test("document title starts with the node name", async (testContext) => {
  const { page } = await openPage(testContext);
  assert.equal(await page.title(), `${demoStatus.node} · 2 of 8 GPUs need attention · gpuwarden`);
});

test("filter displays only the GPUs that match the query", async (testContext) => {
  const { page } = await openMockedPage(testContext, ({ gpus }) => {
    gpus[6].allocations = [{ job_id: "3", user: "Grace", account: "physics", partition: "long" }];
    gpus[3].allocations = [{ container: "123456789012" }, { job_id: "77.pbs", user: "demo" }];
    gpus[4].allocations = [
      { namespace: "demo", pod: "pretrain-73", container: "main", labels: { Team: "vision", run: "9" } },
    ];
  });
  for (const [query, expectedIndices] of [
    ["3", [3, 6]],
    ["GPU 3", [3]],
    ["job 3", [6]],
    ["gpu0, 7,", [0, 7]],
    ["grace", [6]],
    ["physics long", [6]],
    ["research/pretrain", [0, 1, 5]],
    ["serving 2", [2]],
    ["inference-7-1", [7]],
    [demoStatus.gpus[4].uuid, [4]],
    [demoStatus.gpus[1].pci_bus_id, [1]],
    ["(.*", []],
    ["pod pretrain-73", [4]],
    ["pod:pretrain-73", [4]],
    ["pod research/pretrain-1", [1]],
    ["pod grace", []],
    ["pod", [0, 1, 2, 4, 5, 7]],
    ["demo", [3, 4]],
    ["user demo", [3]],
    ["user=demo", [3]],
    ["namespace demo", [4]],
    ["account physics partition long", [6]],
    ["job 3 · Grace", [6]],
    ["job 77", [3]],
    ["job 7", []],
    ["container 123456789012", [3]],
    ["MIG 1", [7]],
    ["gpu h100 1", [1]],
    ["team=vision", [4]],
    ["team vision", [4]],
    ["label team=vision", [4]],
    ["vision", [4]],
    ["run=9", [4]],
    ["team=grace", []],
    ["stalled", [6]],
    ["degraded", [5]],
  ]) {
    await page.getByRole("searchbox").fill(query);
    assert.deepEqual(await getDisplayedGpuIndices(page), expectedIndices, `GPU indices for query "${query}"`);
    assert.equal(await getText(page.getByRole("status")), `Showing ${expectedIndices.length} of 8 GPUs`);
  }
});

test("filter does not affect the summary", async (testContext) => {
  const { page } = await openMockedPage(testContext, () => {});
  for (const query of ["GPU 3", "serving", "(.*"]) {
    await page.getByRole("searchbox").fill(query);
    assert.match(await getSummaryText(page), /^2 of 8 GPUs need attention/);
  }
});

test("filter persists across a reload", async (testContext) => {
  const { page } = await openPage(testContext);
  await page.getByRole("searchbox").fill("serving");
  await page.reload();
  await locateCard(page, 0).waitFor();
  assert.deepEqual(await getDisplayedGpuIndices(page), [2, 7]);
});

test("link to a filtered-out GPU clears the filter", async (testContext) => {
  const { page } = await openPage(testContext);
  await followLinkToFilteredOutGpu(page);
  assert.equal(await getText(page.locator(".link-target h2")), "GPU 3");
  assert.equal((await getDisplayedGpuIndices(page)).length, DEMO_GPU_COUNT);
});

test("back navigation restores the filter", async (testContext) => {
  const { page } = await openPage(testContext);
  await followLinkToFilteredOutGpu(page);
  await page.goBack();
  await page.getByText("Showing 2 of 8 GPUs").waitFor();
});

test("link by index scrolls to the GPU", async (testContext) => {
  const { page } = await openPage(testContext, { url: `${LARGE_DRY_RUN_URL}#gpu-41`, viewport: MOBILE_VIEWPORT });
  assert.equal(await getText(page.locator(".link-target h2")), "GPU 41");
  assert.ok(await isAtViewportTop(locateCard(page, 41)));
});

test("link by UUID scrolls to the GPU", async (testContext) => {
  const { page } = await openPage(testContext, { url: LARGE_DRY_RUN_URL, viewport: MOBILE_VIEWPORT });
  const url = await locateCard(page, 62)
    .locator("h2 a")
    .evaluate((link) => link.href);
  await page.goto("about:blank");
  await page.goto(url);
  await page.locator(".link-target").waitFor();
  assert.ok(await isAtViewportTop(locateCard(page, 62)));
});

test("link scrolls to the GPU only once", async (testContext) => {
  const { page } = await openPage(testContext, { url: `${LARGE_DRY_RUN_URL}#gpu-41`, viewport: MOBILE_VIEWPORT });
  await page.evaluate(() => scrollTo(0, 0));
  await waitForTextChange(page, "update-time");
  assert.equal(await page.evaluate(() => scrollY), 0);
});

test("link opened before the first poll scrolls to the GPU after the poll", async (testContext) => {
  const markNotReady = (status) => Object.assign(status, { ready: false, gpus: [] });
  const options = { url: `${DEMO_URL}#gpu-4`, viewport: MOBILE_VIEWPORT };
  const { page, status } = await openMockedPage(testContext, markNotReady, options);
  Object.assign(status, demoStatus);
  assert.ok(await isAtViewportTop(page.locator(".link-target")));
});
