// Tests what the dashboards display for the fleet in fleet.ts.
import assert from "node:assert/strict";
import { after, afterEach, test } from "node:test";
import type { Page } from "playwright-core";
import { browser, buildPath, context, openDashboard, refreshDashboard, VIEWPORTS } from "./driver.ts";
import { CONTESTED_REASON, DRIVER_ERROR, getTimestamp, NODES } from "./fleet.ts";
import {
  findTruncatedText,
  getColorName,
  getPanel,
  readChartColors,
  readColumns,
  readRows,
  readStat,
} from "./inspect.ts";

const GPU_INDICES = ["0", "1", "2", "3", "4", "5", "6", "7"];
/** An allowance for the navigation and toolbar that a Grafana server adds above a dashboard. */
const NAVIGATION_HEIGHT_PX = 80;

afterEach(() => Promise.all(context.pages().map((page) => page.close())));
after(() => browser.close());

async function assertOnFirstScreen(page: Page, type: string, title: string): Promise<void> {
  const box = await getPanel(page, type, title).boundingBox();
  const bottom = (box?.y ?? Infinity) + (box?.height ?? 0) + NAVIGATION_HEIGHT_PX;
  const { height } = page.viewportSize() ?? { height: 0 };
  assert(bottom <= height, `panel "${title}" ends at ${bottom} px, below the viewport's ${height} px`);
}

/** Asserts that every table with one row for each GPU shows all of them without scrolling. */
async function assertAllGpusVisible(page: Page, minTableCount: number): Promise<void> {
  const tables = await Promise.all((await page.locator("[data-panel-type=table]").all()).map(readRows));
  const gpuTables = tables.filter((rows) => String(rows.map(({ cells }) => cells.GPU?.text)) === String(GPU_INDICES));
  assert(gpuTables.length >= minTableCount, `expected ${minTableCount} tables of 8 GPUs, found ${gpuTables.length}`);
  for (const rows of gpuTables) {
    const visibleGpus = rows.filter((row) => row.isVisible).map(({ cells }) => cells.GPU.text);
    assert.deepEqual(visibleGpus, GPU_INDICES, `hidden GPUs in the table with columns ${Object.keys(rows[0].cells)}`);
  }
}

async function getLink(page: Page, title: string, column: string, text: string): Promise<string> {
  const rows = await readRows(getPanel(page, "table", title));
  const link = rows.find(({ cells }) => cells[column]?.text.includes(text))?.cells[column].link;
  assert(link, `table "${title}" has no link "${text}" in column "${column}"`);
  return link;
}

for (const viewport of VIEWPORTS) {
  test(`a faulty fleet lists its problems worst first at ${viewport.width} px`, async () => {
    const page = await openDashboard(buildPath("fleet", "faulty"), viewport);
    assert.deepEqual(await findTruncatedText(page), []);
    assert.deepEqual(await readColumns(page, "Problems", ["Severity", "Node", "GPU", "Problem"]), [
      ["down", NODES.driverless, "", `nvidia driver: ${DRIVER_ERROR}`],
      ["down", NODES.poweredOff, "", "cannot be scraped"],
      ["failed", NODES.failing, "3", "uncorrectable_memory"],
      ["degraded", NODES.failing, "5", "thermal_slowdown"],
      ["unknown", NODES.slurm, "7", "cannot be read"],
      ["warning", NODES.enforcing, "6", `enforcement contested: ${CONTESTED_REASON}`],
      ["warning", NODES.enforcing, "6", "sm setting has drifted (changed)"],
      ["warning", NODES.slurm, "1", "straggler at 57% of the clock of job 4815162"],
      ["warning", NODES.slurm, "", "job 4815163 has stalled"],
    ]);
    const rows = await readRows(getPanel(page, "table", "Problems"));
    assert(rows.at(-1)?.isVisible, "the last problem is not visible without scrolling");
    assert.deepEqual(
      rows.slice(2, 4).map(({ cells }) => cells["What to do"].text),
      ["Stop the GPU's work, and reset it", "Check the cooling"],
    );
    assert.deepEqual(
      rows.map(({ cells }) => getColorName(cells.Severity.background)),
      ["red", "red", "red", "orange", "purple", "yellow", "yellow", "yellow", "yellow"],
    );
    const stats = await Promise.all(
      ["Nodes down", "Failed", "Degraded", "Unknown"].map((title) => readStat(page, title)),
    );
    assert.deepEqual(stats.map(String), ["2,red", "1,red", "1,orange", "1,purple"]);
    assert.deepEqual(await readStat(page, "Stalled"), ["3", "yellow"]);
    assert.deepEqual(await readStat(page, "Failed diagnosis"), ["1", "red"]);
    assert.deepEqual(await readColumns(page, "Stalled jobs", ["Pod or job", "Stalled GPUs"]), [["4815163", "3"]]);
    const healthChart = getPanel(page, "timeseries", "GPUs that are not ok");
    assert.deepEqual(await readChartColors(healthChart, 0.92), ["red", "orange", "purple"]);
    await assertOnFirstScreen(page, "table", "Problems");
    for (const title of ["Allocated", "Utilisation", "Power"]) await assertOnFirstScreen(page, "stat", title);
  });

  test(`a healthy fleet has no problems at ${viewport.width} px`, async () => {
    const page = await openDashboard(buildPath("fleet", "healthy"), viewport);
    assert.deepEqual(await findTruncatedText(page), []);
    assert.equal(await getPanel(page, "table", "Problems").innerText(), "No problems");
    const speedTitles = ["Drifted", "Throttled", "Straggling", "Stalled", "Failed diagnosis"];
    for (const title of ["Nodes down", "Failed", "Degraded", "Unknown", ...speedTitles]) {
      assert.deepEqual(await readStat(page, title), ["0", "green"], title);
    }
    assert.deepEqual(await readChartColors(getPanel(page, "timeseries", "GPUs that are not ok"), 0.92), []);
  });

  test(`the node dashboard shows eight GPUs and their health at ${viewport.width} px`, async () => {
    const page = await openDashboard(buildPath("node", "faulty", { instance: NODES.failing }), viewport);
    assert.deepEqual(await findTruncatedText(page), []);
    await assertAllGpusVisible(page, 10);
    await assertOnFirstScreen(page, "table", "GPUs");
    const rows = await readRows(getPanel(page, "table", "GPUs"));
    assert.deepEqual(
      rows.slice(3, 6).map(({ cells }) => `${cells.Health.text} ${getColorName(cells.Health.color)}`),
      ["failed red", "ok green", "degraded orange"],
    );
    assert.deepEqual(await readColumns(page, "Problems", ["GPU", "Problem"]), [
      ["3", "uncorrectable_memory"],
      ["5", "thermal_slowdown"],
    ]);
    const diagnostics = await readRows(getPanel(page, "table", "Diagnostics"));
    assert.deepEqual(
      diagnostics.slice(3, 5).map(({ cells }) => `${cells.Result.text} ${getColorName(cells.Result.color)}`),
      ["failed red", "passed green"],
    );
  });

  test(`the clocks dashboard shows the settings and each correction at ${viewport.width} px`, async () => {
    const page = await openDashboard(buildPath("clocks", "faulty", { instance: NODES.enforcing }), viewport);
    assert.deepEqual(await findTruncatedText(page), []);
    await assertAllGpusVisible(page, 4);
    await assertOnFirstScreen(page, "table", "SM clock");
    const clocks = await readColumns(page, "SM clock", ["Current", "Applied", "Original", "Drift", "Corrections"]);
    assert.deepEqual(clocks.slice(6), [
      ["1155 MHz", "1200 MHz", "1980 MHz", "drifted", "5"],
      ["1320 MHz", "1410 MHz", "1980 MHz", "on target", "0"],
    ]);
    const formatTime = (minute: number): string =>
      new Date(getTimestamp(minute) * 1000).toISOString().slice(0, 19).replace("T", " ");
    assert.deepEqual(await readColumns(page, "Each correction", ["Time", "GPU", "Setting", "Cause", "Count"]), [
      [formatTime(-14), "6", "sm", "changed", "2"],
      [formatTime(-17), "6", "sm", "changed", "1"],
      [formatTime(-21), "6", "sm", "changed", "2"],
      [formatTime(-33), "2", "power_limit", "changed", "1"],
      [formatTime(-47), "2", "sm", "foreign_lock", "1"],
    ]);
    assert.equal(await getPanel(page, "timeseries", "SM clock against its settings").count(), GPU_INDICES.length);
    assert.match(await getPanel(page, "timeseries", "Energy for each busy second").innerText(), /canary\s+rest/);
  });

  test(`the usage dashboard shows the eight GPUs of a pod at ${viewport.width} px`, async () => {
    const page = await openDashboard(buildPath("usage", "faulty", { workload: ".*-worker-1" }), viewport);
    assert.deepEqual(await findTruncatedText(page), []);
    const rows = await readRows(getPanel(page, "table", "Its GPUs"));
    const visibleGpus = rows.filter((row) => row.isVisible).map(({ cells }) => cells.GPU.text);
    assert.deepEqual(visibleGpus.toSorted(), GPU_INDICES);
    const workloads = await readColumns(page, "Workloads by idle time", ["Pod or job"]);
    assert(workloads.length > 0 && workloads.every(([name]) => name), `a linked cell is empty: ${workloads}`);
    assert.deepEqual(await readColumns(page, "By pod label team", ["Label", "GPU-hours"]), [
      ["foundation-models", "12.0"],
      ["assistant", "8.0"],
    ]);
    const runningWorkloads = await readColumns(page, "Running workloads", [
      "Pod or job",
      "Stalled",
      "FLOP efficiency (estimate)",
    ]);
    assert.deepEqual(runningWorkloads.filter(([name]) => name.startsWith("48151")).toSorted(), [
      ["4815162", "0%", "47%"],
      ["4815163", "75%", "0%"],
    ]);
    // Grafana divides two queries for the busy share.
    assert.deepEqual(await readColumns(page, "By user", ["User", "GPU-hours", "Busy share"]), [
      ["mgarcia", "8.0", "78%"],
    ]);
    assert.match(await getPanel(page, "stat", "Busy share").innerText(), /^8\d\.\d%$/);
  });
}

for (const [node, problem] of [
  [NODES.driverless, `nvidia driver: ${DRIVER_ERROR}`],
  [NODES.poweredOff, "cannot be scraped"],
]) {
  test(`${node}, which has no GPU series, stays selected after a refresh`, async () => {
    const fleetPage = await openDashboard(buildPath("fleet", "faulty"));
    const page = await openDashboard(await getLink(fleetPage, "Problems", "Node", node));
    await refreshDashboard(page);
    assert.equal(new URL(page.url()).searchParams.get("var-instance"), node);
    assert(await page.getByText(node, { exact: true }).isVisible(), `the picker does not show ${node}`);
    assert.deepEqual(await readColumns(page, "Problems", ["Problem"]), [[problem]]);
  });
}

test("a problem links to its GPU, and a job to its usage", async () => {
  const fleetPage = await openDashboard(buildPath("fleet", "faulty"));
  const clocksPage = await openDashboard(await getLink(fleetPage, "Problems", "Problem", "has drifted"));
  assert.deepEqual(await readColumns(clocksPage, "SM clock", ["GPU", "Drift"]), [["6", "drifted"]]);
  const usagePage = await openDashboard(await getLink(fleetPage, "Allocated and idle", "Pod or job", "4815163"));
  assert.deepEqual((await readColumns(usagePage, "Its GPUs", ["GPU"])).flat().toSorted(), GPU_INDICES.slice(4));
});

test("a time range without metrics is not reported as healthy", async () => {
  const page = await openDashboard(buildPath("fleet", "empty"));
  assert.deepEqual(await readColumns(page, "Problems", ["Severity", "Problem"]), [
    ["unknown", "no metrics from gpuwarden"],
  ]);
  assert.equal(await getPanel(page, "stat", "Failed").innerText(), "No data");
  const usagePage = await openDashboard(buildPath("usage", "empty"));
  assert.equal(await getPanel(usagePage, "stat", "Busy share").innerText(), "No data");
});
