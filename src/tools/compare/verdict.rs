//! Which side did better, and how sure that is.

use serde::Serialize;

use super::side::Mode;
use super::tally::Tally;
use crate::tools::report::{rounded, seconds};

const ENOUGH_SAMPLES: u64 = 20;
/// Even a stall proves nothing unless the other side was seen to work.
const MIN_WINNER_SAMPLES: u64 = 2;
/// Gaps that differ by fewer seconds than this differ by jitter, not by a stall.
const STALL_MARGIN: f64 = 2.0;
/// A proxy always adds some latency. Less than this is of no consequence to a Lease.
const TOLERATED_LATENCY: f64 = 0.025;
const BATCHES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Winner {
    ProxiedBetter,
    NoDifference,
    ProxiedWorse,
    TooFewSamples,
}

/// Proxied less direct, with its 95 % confidence interval.
#[derive(Debug, Serialize)]
pub struct Difference {
    pub measure: &'static str,
    pub estimate_ms: f64,
    pub low_ms: f64,
    pub high_ms: f64,
}

/// Calls that follow each other are alike, and so are the gaps of one node. So the interval is taken over what is
/// nearly independent: batches of calls, or whole nodes.
pub fn difference(mode: Mode, direct: &Tally, proxied: &Tally) -> Option<Difference> {
    let (measure, units): (_, fn(&Tally) -> Vec<f64>) = match mode {
        Mode::Node => ("median latency", batch_medians),
        Mode::Fleet => ("mean worst gap of a node", Tally::worst_gaps),
    };
    let (estimate, margin) = welch(&units(direct), &units(proxied))?;
    let [estimate_ms, low_ms, high_ms] = [estimate, estimate - margin, estimate + margin].map(|s| rounded(s * 1e3));
    Some(Difference { measure, estimate_ms, low_ms, high_ms })
}

/// `blind` is the share of the time in which nothing could be seen.
pub fn verdict(
    mode: Mode,
    direct: &Tally,
    proxied: &Tally,
    difference: Option<&Difference>,
    blind: f64,
) -> (Winner, String) {
    let sides = [(Winner::ProxiedWorse, "worse", proxied, direct), (Winner::ProxiedBetter, "better", direct, proxied)];
    let worst = |tally: &Tally| seconds(tally.worst_gaps().last().copied().unwrap_or(0.0));
    let gaps = format!("the worst gap was {} direct and {} proxied", worst(direct), worst(proxied));
    for (verdict, word, loser, winner) in sides {
        if winner.samples >= MIN_WINNER_SAMPLES && stalled(loser, winner) {
            return (verdict, format!("The proxy did {word}: {gaps}."));
        }
    }
    if direct.samples >= MIN_WINNER_SAMPLES && proxied.share_past_grace() > direct.share_past_grace() {
        return (
            Winner::ProxiedWorse,
            format!("The proxy did worse: more of its nodes outran the grace period; {gaps}."),
        );
    }

    if blind > 0.5 {
        return (Winner::TooFewSamples, "Too few samples to tell: this view was blind most of the time.".into());
    }
    let Some(difference) = difference.filter(|_| direct.samples.min(proxied.samples) >= ENOUGH_SAMPLES) else {
        let nodes = if mode == Mode::Fleet { ", from two nodes or more" } else { "" };
        return (Winner::TooFewSamples, format!("Too few samples to tell: each side needs {ENOUGH_SAMPLES}{nodes}."));
    };
    for (verdict, word, loser, winner) in sides {
        if mode == Mode::Node && fails_more(loser, winner) {
            let failures = format!("{} calls failed direct and {} through it", direct.failures, proxied.failures);
            return (verdict, format!("The proxy did {word}: {failures}."));
        }
    }
    let tolerance = 1e3 * if mode == Mode::Node { TOLERATED_LATENCY } else { STALL_MARGIN };
    let measure = difference.measure;
    let size = seconds(difference.estimate_ms.abs() / 1e3);
    let sense = if difference.estimate_ms > 0.0 { "longer" } else { "shorter" };
    let effect = format!("the {measure} was {size} {sense} through the proxy");
    match (difference.low_ms, difference.high_ms) {
        (low, _) if low > tolerance => (Winner::ProxiedWorse, format!("The proxy did worse: {effect}.")),
        (_, high) if high < -tolerance => (Winner::ProxiedBetter, format!("The proxy did better: {effect}.")),
        (low, high) if low > 0.0 || high < 0.0 => {
            (Winner::NoDifference, format!("No difference that matters: {effect}."))
        }
        _ => (Winner::NoDifference, "No difference can be shown.".into()),
    }
}

/// A stall is seen, not estimated: at least half of one side's nodes had a gap well beyond any on the other.
fn stalled(loser: &Tally, winner: &Tally) -> bool {
    let loser_gaps = loser.worst_gaps();
    let winner_gaps = winner.worst_gaps();
    loser_gaps
        .get(loser_gaps.len() / 2)
        .zip(winner_gaps.last())
        .is_some_and(|(typical, worst)| *typical > (worst + STALL_MARGIN).max(worst * 1.25))
}

/// The two-proportion z-test, at 95 %.
fn fails_more(loser: &Tally, winner: &Tally) -> bool {
    let [(a, n), (b, m)] = [loser, winner].map(|side| (side.failures as f64, (side.failures + side.samples) as f64));
    let pooled = (a + b) / (n + m);
    a / n - b / m > 1.96 * (pooled * (1.0 - pooled) * (1.0 / n + 1.0 / m)).sqrt()
}

fn batch_medians(tally: &Tally) -> Vec<f64> {
    let total = tally.history.len();
    let medians = (0..BATCHES).filter(|_| total as u64 >= ENOUGH_SAMPLES).map(|index| {
        let mut batch = tally.history[total * index / BATCHES..total * (index + 1) / BATCHES].to_vec();
        batch.sort_by(f32::total_cmp);
        f64::from(batch[(batch.len() - 1) / 2].midpoint(batch[batch.len() / 2]))
    });
    medians.collect()
}

/// The mean of `b` less the mean of `a`, and the half-width of Welch's 95 % interval for it.
fn welch(a: &[f64], b: &[f64]) -> Option<(f64, f64)> {
    let moments = |values: &[f64]| {
        let n = values.len() as f64;
        let mean = values.iter().sum::<f64>() / n;
        let error = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (n - 1.0) / n;
        (n >= 2.0).then_some((mean, error, n - 1.0))
    };
    let (mean_a, error_a, freedom_a) = moments(a)?;
    let (mean_b, error_b, freedom_b) = moments(b)?;
    let freedom = (error_a + error_b).powi(2) / (error_a.powi(2) / freedom_a + error_b.powi(2) / freedom_b);
    Some((mean_b - mean_a, student(freedom.max(1.0)) * (error_a + error_b).sqrt()))
}

/// The 97.5th percentile of Student's t, erring on the wide side.
fn student(freedom: f64) -> f64 {
    const SMALL: [f64; 10] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];
    SMALL.get((freedom + 1e-9) as usize - 1).copied().unwrap_or(1.96 + 2.7 / freedom)
}

#[cfg(test)]
mod tests {
    use super::Winner::*;
    use super::*;

    /// 200 calls of about `latency`, and one gap of `gap`.
    fn node(rng: &mut fastrand::Rng, latency: f64, gap: f64) -> Tally {
        let mut tally = cohort(&[gap], Mode::Node);
        for _ in 0..200 {
            tally.sample(0.0, latency * (0.5 + rng.f64()));
        }
        tally
    }

    fn cohort(worst_gaps: &[f64], mode: Mode) -> Tally {
        let mut tally = Tally::new(mode, 50.0);
        for (name, gap) in worst_gaps.iter().enumerate() {
            tally.renew(&name.to_string(), 0.0);
            tally.end_gap(&name.to_string(), *gap);
            if mode == Mode::Fleet {
                for _ in 0..10 {
                    tally.sample(0.0, 10.0);
                }
            }
        }
        tally
    }

    fn winner_of(mode: Mode, direct: &Tally, proxied: &Tally) -> Winner {
        verdict(mode, direct, proxied, difference(mode, direct, proxied).as_ref(), 0.0).0
    }

    #[test]
    fn the_interval_matches_a_worked_example() {
        // Means 3 and 6, both variances 2.5: the standard error is 1, with 8 degrees of freedom.
        assert_eq!(welch(&[1.0, 2.0, 3.0, 4.0, 5.0], &[4.0, 5.0, 6.0, 7.0, 8.0]), Some((3.0, 2.306)));
        assert_eq!(welch(&[1.0, 1.0], &[1.0, 1.0]), Some((0.0, 0.0)));
        assert_eq!(welch(&[1.0], &[1.0, 2.0]), None);
    }

    #[test]
    fn the_interval_covers_the_truth_about_95_times_in_100() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let covered = (0..1000).filter(|_| {
            let found = difference(Mode::Node, &node(rng, 0.004, 1.0), &node(rng, 0.005, 1.0)).unwrap();
            (found.low_ms..=found.high_ms).contains(&1.0)
        });
        assert!((930..=975).contains(&covered.count()));
    }

    #[test]
    fn on_a_node_stalls_and_failures_count_and_a_little_latency_does_not() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let cases = [
            ((0.004, 0.5), (0.004, 0.5), NoDifference),
            ((0.004, 0.5), (0.006, 1.5), NoDifference),
            ((0.004, 0.5), (0.060, 0.5), ProxiedWorse),
            ((0.060, 0.5), (0.004, 0.5), ProxiedBetter),
            ((0.004, 9.0), (0.006, 0.6), ProxiedBetter),
            ((0.004, 0.6), (0.004, 9.0), ProxiedWorse),
            ((0.004, 30.0), (0.004, 33.0), NoDifference),
        ];
        for (a, b, expected) in cases {
            assert_eq!(winner_of(Mode::Node, &node(rng, a.0, a.1), &node(rng, b.0, b.1)), expected, "{a:?} {b:?}");
        }
        let mut flaky = node(rng, 0.004, 1.0);
        flaky.fail(0.0, 0.004, 1, "503".into());
        assert_eq!(winner_of(Mode::Node, &node(rng, 0.004, 0.5), &flaky), NoDifference);
        flaky.fail(0.0, 0.004, 20, "503".into());
        assert_eq!(winner_of(Mode::Node, &node(rng, 0.004, 0.5), &flaky), ProxiedWorse);
    }

    #[test]
    fn two_dead_sides_are_no_result() {
        assert_eq!(winner_of(Mode::Node, &cohort(&[60.0], Mode::Node), &cohort(&[30.0], Mode::Node)), TooFewSamples);
    }

    #[test]
    fn in_a_fleet_one_unlucky_node_proves_no_gain_but_closes_the_gate() {
        let calm = [10.3; 30];
        let with = |stalled: usize| [&calm[stalled..], &vec![110.0; stalled]].concat();
        let cases: [(&[f64], &[f64], _); 6] = [
            (&calm, &calm, NoDifference),
            (&with(1), &calm[..3], NoDifference),
            (&with(10), &calm, ProxiedBetter),
            (&calm, &with(1), ProxiedWorse),
            (&[40.0], &[10.3], ProxiedBetter),
            (&[10.2], &[10.3], TooFewSamples),
        ];
        for (a, b, expected) in cases {
            assert_eq!(
                winner_of(Mode::Fleet, &cohort(a, Mode::Fleet), &cohort(b, Mode::Fleet)),
                expected,
                "{a:?} {b:?}"
            );
        }
        let calm = cohort(&calm, Mode::Fleet);
        assert_eq!(
            verdict(Mode::Fleet, &calm, &calm, difference(Mode::Fleet, &calm, &calm).as_ref(), 0.6).0,
            TooFewSamples
        );
    }
}
