// Saves a picture of each dashboard for both states of the fleet and both widths, and one of the fleet's first
// screen. Usage: screenshot.ts OUTPUT_DIRECTORY
import { join } from "node:path";
import { browser, buildPath, openDashboard, VIEWPORTS } from "./driver.ts";
import { NODES } from "./fleet.ts";

// Playwright's full-page mode resizes the page, which makes Grafana redraw the panels during the capture.
const MAX_PAGE_HEIGHT_PX = 8400;
const FIRST_SCREEN_SIZE = { width: 1280, height: 904 };
const VARIABLES_BY_DASHBOARD: Record<string, Record<string, string>> = {
  fleet: {},
  node: { instance: NODES.failing },
  clocks: { instance: NODES.enforcing },
  usage: { workload: "4815162" },
};

for (const [dashboard, variables] of Object.entries(VARIABLES_BY_DASHBOARD)) {
  for (const state of ["healthy", "faulty"] as const) {
    for (const { width } of VIEWPORTS) {
      const page = await openDashboard(buildPath(dashboard, state, variables), { width, height: MAX_PAGE_HEIGHT_PX });
      const name = `${dashboard}-${state}-${width}`;
      await page
        .locator("#root > div")
        .first()
        .screenshot({ path: join(process.argv[2], `${name}.png`) });
      if (name === `fleet-faulty-${FIRST_SCREEN_SIZE.width}`) {
        const clip = { x: 0, y: 0, ...FIRST_SCREEN_SIZE };
        await page.screenshot({ path: join(process.argv[2], "first-screen.png"), clip });
      }
      await page.close();
    }
  }
}
await browser.close();
