// Captures the README's screenshot of the demo at $DEMO_URL, after HISTORY_MINUTES of history are recorded.
// Usage: node screenshot.js OUTPUT_PATH HISTORY_MINUTES
import { setTimeout as sleep } from "node:timers/promises";
import { launchBrowser } from "./browser.js";

const SECONDS_PER_MINUTE = 60;
const MS_PER_SECOND = 1000;
const VIEWPORT = { width: 1500, height: 800 };

const [outputPath, historyMinutes] = process.argv.slice(2);
const history = await (await fetch(`${process.env.DEMO_URL}api/v1/history`)).json();
const [oldestPointSeconds] = history.gpus[0].points[0];
const recordedSeconds = history.now_unix_seconds - oldestPointSeconds;
const delaySeconds = Math.max(0, Math.round(historyMinutes * SECONDS_PER_MINUTE - recordedSeconds));
console.log(`waiting ${delaySeconds} s until ${historyMinutes} min of history are recorded`);
await sleep(delaySeconds * MS_PER_SECOND);

await using browser = await launchBrowser();
const page = await browser.newPage({ viewport: VIEWPORT, locale: "en-GB" });
await page.goto(process.env.DEMO_URL);
await page.waitForSelector(".drift-range");
await page.waitForSelector(".sparklines :text('MHz')");
await page.screenshot({ path: outputPath, fullPage: true });
