// Grafana's types, narrowed so that each panel type has its own options.
import type * as schema from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeline from "@grafana/schema/dist/esm/raw/composable/statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// Recursively replaces string enums with their literal values, since JSON has no enums.
type WithEnumLiterals<T> = T extends string
  ? `${T}`
  : T extends object
    ? { [K in keyof T]: WithEnumLiterals<T[K]> }
    : T;

type Panel<PanelType, Options, CustomConfig> = Omit<
  schema.Panel,
  "type" | "options" | "fieldConfig"
> & {
  type: PanelType;
  options: Options;
  fieldConfig: {
    defaults: Omit<schema.FieldConfig, "custom"> & { custom?: CustomConfig };
    overrides: schema.FieldConfigSource["overrides"];
  };
};

export type Dashboard = WithEnumLiterals<
  Omit<schema.Dashboard, "panels"> & {
    panels: (
      | schema.RowPanel
      | Panel<"stat", stat.Options, never>
      | Panel<"state-timeline", timeline.Options, timeline.FieldConfig>
      | Panel<"table", table.Options, table.FieldConfig>
      | Panel<"timeseries", timeseries.Options, timeseries.FieldConfig>
    )[];
  }
>;
