// Validates the identifiers that Grafana types as plain strings: units, transformations and field
// matchers. Each argument is the path of a dashboard JSON file.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { DataTransformerID, FieldMatcherID, getValueFormats } from "@grafana/data";
import type { Dashboard } from "./types";

// Grafana's date formatters read the browser's `navigator.languages`.
Object.defineProperty(globalThis, "navigator", { value: { languages: ["en"] } });

const validUnits = new Set<string>(
  getValueFormats().flatMap((category) => category.submenu.map((format) => format.value)),
);
const validTransformationIds = new Set<string>(Object.values(DataTransformerID));
const validMatcherIds = new Set<string>(Object.values(FieldMatcherID));

for (const path of process.argv.slice(2)) {
  const dashboard: Dashboard = JSON.parse(readFileSync(path, "utf8"));
  const usedUnits = new Set<string>();
  for (const panel of dashboard.panels) {
    if (panel.type === "row") continue;
    const context = `panel "${panel.title}" in ${path}`;
    for (const { id } of panel.transformations ?? []) {
      assert(validTransformationIds.has(id), `unknown transformation ID "${id}" in ${context}`);
    }
    usedUnits.add(panel.fieldConfig.defaults.unit ?? "none");
    for (const { matcher, properties } of panel.fieldConfig.overrides) {
      assert(validMatcherIds.has(matcher.id), `unknown matcher ID "${matcher.id}" in ${context}`);
      usedUnits.add(String(properties.find(({ id }) => id === "unit")?.value ?? "none"));
    }
  }
  for (const unit of usedUnits.difference(validUnits)) {
    assert(unit.startsWith("suffix:"), `unknown unit "${unit}" in ${path}`);
  }
  console.log(
    `${dashboard.title}: ${dashboard.panels.length} panels and ${usedUnits.size} units are valid`,
  );
}
