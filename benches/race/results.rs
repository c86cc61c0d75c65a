//! Each part's raw figures, kept under `target` so that parts can be run one at a time.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::trial;

/// `name` is that of a part, or that and a dot and a word.
pub fn save(name: &str, figures: &impl Serialize) {
    fs::create_dir_all(dir()).unwrap();
    fs::write(path(name), serde_json::to_vec_pretty(figures).unwrap()).unwrap();
}

pub fn load<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_slice(&fs::read(path(name)).ok()?).ok()
}

/// So that an earlier run's figures cannot stand in for those of a part that fails.
pub fn forget(part: &str) {
    for file in fs::read_dir(dir()).into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().split('.').next() == Some(part) {
            fs::remove_file(file.path()).unwrap();
        }
    }
}

fn path(name: &str) -> PathBuf {
    dir().join(format!("{name}.json"))
}

pub fn dir() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(trial::or("race", "race-trial"))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    median_and_noise(values).0
}

/// The noise is half the width of the median's 95 % confidence interval, which reaches √n places to either side.
pub fn median_and_noise(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let middle = values.len() / 2;
    let reach = values.len().isqrt();
    let low = middle.saturating_sub(reach);
    let high = (middle + reach).min(values.len() - 1);
    (values[middle], (values[high] - values[low]) / 2.0)
}

pub fn worst(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}
