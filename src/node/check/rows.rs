//! What a check found, row by row.

use serde::Serialize;

use crate::base::terminal;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckVerdict {
    Ok,
    Warning,
    /// Wrong, but no reason not to install: the proxy is there to survive it, or `install` mends it.
    #[serde(rename = "failed")]
    Survivable,
    Failed,
}

#[derive(Clone, Serialize)]
struct CheckRow {
    check: String,
    result: CheckVerdict,
    detail: String,
}

#[derive(Clone, Default, Serialize)]
pub struct Rows(Vec<CheckRow>);

impl Rows {
    pub(super) fn add(&mut self, check: impl Into<String>, result: CheckVerdict, detail: impl Into<String>) {
        self.0.push(CheckRow { check: check.into(), result, detail: detail.into() });
    }

    pub fn table(&self) -> String {
        let rows = self.0.iter().map(|row| {
            let result = match row.result {
                CheckVerdict::Ok => "ok",
                CheckVerdict::Warning => "warning",
                CheckVerdict::Survivable | CheckVerdict::Failed => "FAILED",
            };
            [row.check.clone(), result.into(), row.detail.clone()]
        });
        terminal::table(&["CHECK", "RESULT", "DETAIL"], rows)
    }

    pub fn all_passed(&self) -> bool {
        self.0.iter().all(|row| matches!(row.result, CheckVerdict::Ok | CheckVerdict::Warning))
    }

    /// The first failure that no proxy could work with.
    pub(super) fn blocker(&self) -> Option<String> {
        self.0.iter().find(|row| row.result == CheckVerdict::Failed).map(|row| format!("{}: {}", row.check, row.detail))
    }
}
