//! Expands Slurm hostlist expressions, such as `n[01-04,9],login`, preserving their order.

use anyhow::{Context, ensure};

const MAX_NAMES: usize = 1 << 16;
/// The limit on a host name.
const MAX_NAME_BYTES: usize = 255;

pub(crate) fn expand_hostlist(list: &str) -> anyhow::Result<Vec<String>> {
    let mut is_in_brackets = false;
    let is_separator = |c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        c == ',' && !is_in_brackets
    };
    let mut names = Vec::new();
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        names.extend(
            expand_pattern(pattern)
                .with_context(|| format!("cannot expand Slurm hostlist {list:?}"))?,
        );
        ensure!(names.len() <= MAX_NAMES, "hostlist expands to more than {MAX_NAMES} names");
    }
    Ok(names)
}

fn expand_pattern(mut rest: &str) -> anyhow::Result<Vec<String>> {
    let mut names = vec![String::new()];
    let mut name_length = 0;
    let mut extend_length = |added_length: usize| {
        name_length += added_length;
        ensure!(name_length <= MAX_NAME_BYTES, "a name exceeds {MAX_NAME_BYTES} bytes");
        Ok(())
    };
    while let Some((prefix, suffix)) = rest.split_once('[') {
        let (ranges, suffix) = suffix
            .split_once(']')
            .with_context(|| format!("missing closing bracket in {rest:?}"))?;
        extend_length(prefix.len() + ranges.split([',', '-']).map(str::len).max().unwrap_or(0))?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range_values = (first.parse::<u64>()?..=last.parse()?).take(MAX_NAMES + 1);
            numbers.extend(
                range_values.map(|number| format!("{number:0width$}", width = first.len())),
            );
            ensure!(
                names.len().max(1) * numbers.len() <= MAX_NAMES,
                "hostlist expands to more than {MAX_NAMES} names"
            );
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{prefix}{number}")))
            .collect();
        rest = suffix;
    }
    extend_length(rest.len())?;
    Ok(names.into_iter().map(|name| name + rest).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversized_expansion_is_refused() {
        for (list, expected) in [
            ("n[0-65535],n[0-65535]".into(), "more than 65536 names"),
            ("n[1-0][0-65535,0-65535]".into(), "more than 65536 names"),
            (format!("n[{}]", "0".repeat(70_000)), "exceeds 255 bytes"),
            (format!("n[0-65535]{}", "x".repeat(1000)), "exceeds 255 bytes"),
        ] {
            let error = expand_hostlist(&list).unwrap_err().root_cause().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn expansion_preserves_range_order() {
        assert_eq!(
            expand_hostlist("/dev/nvidia[2,0-1],x").unwrap(),
            ["/dev/nvidia2", "/dev/nvidia0", "/dev/nvidia1", "x"]
        );
    }

    #[test]
    fn expansion_preserves_zero_padding() {
        assert_eq!(
            expand_hostlist("r[1-2]n[09-10]-ib").unwrap(),
            ["r1n09-ib", "r1n10-ib", "r2n09-ib", "r2n10-ib"]
        );
    }

    #[test]
    fn oversized_range_is_rejected() {
        assert!(expand_hostlist("n[0-99999999999]").is_err());
    }

    #[test]
    fn unclosed_bracket_is_rejected() {
        assert!(expand_hostlist("n[1").is_err());
    }

    #[test]
    fn random_input_expands_to_bounded_list() {
        let mut rng = fastrand::Rng::with_seed(16);
        for _ in 0..5000 {
            let list: String = (0..rng.usize(..12))
                .map(|_| rng.choice(['n', '[', ']', ',', '-', '0', '9', 'é']).unwrap())
                .collect();
            let names = expand_hostlist(&list).unwrap_or_default();
            assert!(
                names.len() <= MAX_NAMES && names.iter().all(|name| !name.contains('[')),
                "{list}"
            );
        }
    }
}
