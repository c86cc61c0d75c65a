//! Each part's raw figures, kept under `target` so that parts can be run one at a time.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn save(part: &str, figures: &impl Serialize) {
    fs::create_dir_all(path(part).parent().unwrap()).unwrap();
    fs::write(path(part), serde_json::to_vec_pretty(figures).unwrap()).unwrap();
}

pub fn load<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&fs::read(path(part)).ok()?).ok()
}

fn path(part: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("race/{part}.json"))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    median_and_noise(values).0
}

/// The noise is half the width of the median's 95 % confidence interval, which reaches √n places to either side.
pub fn median_and_noise(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let (middle, reach) = (values.len() / 2, values.len().isqrt());
    let (low, high) = (middle.saturating_sub(reach), (middle + reach).min(values.len() - 1));
    (values[middle], (values[high] - values[low]) / 2.0)
}

pub fn worst(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}
