//! A seeded property test of extreme and malformed policy values.

use serde_json::json;

use super::fixture::Fixture;
use crate::{EnforcerTask, Mode, Policy};

const VALUES: [&str; 16] = [
    "1",
    "0.001",
    "345",
    "500",
    "1410",
    "2619",
    "4000",
    "4294967",
    "4294967295",
    "1e99",
    "-1",
    "NaN",
    "max",
    "default",
    "original",
    "100%",
];
const TIMESTAMPS: [&str; 5] = [
    "0000-01-01T00:00:00+23:59",
    "1970-01-01T00:00:00Z",
    "2027-03-01T18:00:00+0000",
    "9999-12-31T23:59:59-23:59",
    "9999-12-31T23:59:60Z",
];

#[test]
fn accepted_policy_keeps_settings_in_range() {
    let mut rng = fastrand::Rng::with_seed(25);
    let mut accepted_count = 0;
    for _ in 0..3000 {
        let [sm, memory, watts, cap] = [(); 4].map(|()| rng.choice(VALUES));
        let section = json!({
            "window": rng.choice(["1ms", "10m", "24h"]),
            "rules": [{"sm": sm, "memory": memory, "power_limit_watts": watts}],
            "power_caps": [{"at_most": cap, "until": rng.choice(TIMESTAMPS)}],
        });
        let Ok(policy) = serde_json::from_value(section.clone()) else { continue };
        accepted_count += 1;
        let mut fixture = Fixture::new(Policy { mode: Mode::On, ..policy }, EnforcerTask::Enforce);
        fixture.run_passes(3);
        let values = fixture.device.settings.direct_values;
        assert!((345..=1980).contains(&values.sm.unwrap()), "{section}");
        assert!((200_000..=700_000).contains(&values.power_limit.unwrap()), "{section}");
    }
    assert!(accepted_count > 200, "only {accepted_count} policies were accepted");
}
