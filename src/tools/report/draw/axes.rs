//! Where a time and a duration fall in the chart.

use jiff::Timestamp;

pub const WIDTH: f64 = 1100.0;
pub const RIGHT: f64 = WIDTH - 12.0;
pub const TOP: f64 = 30.0;
pub const BOTTOM: f64 = TOP + 240.0;

const MAX_TICKS: f64 = 9.0;
const DAY: i64 = 86_400;
const STEPS: [i64; 16] = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 21_600, 43_200];

pub struct Axes {
    pub left: f64,
    pub seconds: f64,
    pub end: Timestamp,
    /// The powers of ten, of seconds, at the bottom and the top.
    pub decades: (i32, i32),
}

impl Axes {
    pub fn x(&self, at: f64) -> f64 {
        tenths(self.left + (at / self.seconds).clamp(0.0, 1.0) * (RIGHT - self.left))
    }

    /// The left edge and width of a span of time. It is at least `least` wide, so that it can be seen.
    pub fn extent(&self, from: f64, to: f64, least: f64) -> (f64, f64) {
        let width = tenths((self.x(to) - self.x(from)).max(least));
        (self.x(from).min(RIGHT - width), width)
    }

    pub fn y(&self, seconds: f64) -> f64 {
        let low = f64::from(self.decades.0);
        let high = f64::from(self.decades.1);
        tenths(BOTTOM - ((seconds.max(1e-9).log10() - low) / (high - low)).clamp(0.0, 1.0) * (BOTTOM - TOP))
    }

    pub fn duration_ticks(&self) -> impl Iterator<Item = (f64, String)> {
        (self.decades.0..=self.decades.1).map(|power| {
            let label = match power {
                ..-3 => format!("{} µs", 10f64.powi(power + 6)),
                -3..0 => format!("{} ms", 10f64.powi(power + 3)),
                _ => format!("{} s", 10f64.powi(power)),
            };
            (self.y(10f64.powi(power)), label)
        })
    }

    /// Round times, counted back from the end: if the wall clock stepped, its latest reading is the best.
    pub fn time_ticks(&self) -> Vec<(f64, String)> {
        let least = self.seconds / MAX_TICKS;
        let step = STEPS.into_iter().find(|step| *step as f64 >= least);
        let step = step.unwrap_or(((least / DAY as f64).ceil() as i64).saturating_mul(DAY));
        let format = match step {
            ..60 => "%H:%M:%S",
            60..10_800 => "%H:%M",
            10_800..DAY => "%b %d %H:%M",
            _ if step < 30 * DAY => "%b %d",
            _ => "%Y-%m-%d",
        };
        let start = self.end.as_millisecond() as f64 / 1e3 - self.seconds;
        let ticks = (0..=MAX_TICKS as i64).filter_map(|back| {
            let second = (self.end.as_second().div_euclid(step) - back).checked_mul(step)?;
            let at = second as f64 - start;
            let time = Timestamp::from_second(second).ok()?;
            (at >= 0.0 && self.x(at) < WIDTH - 42.0).then(|| (self.x(at), time.strftime(format).to_string()))
        });
        ticks.collect()
    }
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
