//! What a check found, row by row.

use serde::Serialize;

use crate::base::terminal;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    /// Wrong, but no reason not to install: the proxy is there to survive it, or `install` mends it.
    #[serde(rename = "failed")]
    Survivable,
    Failed,
}

#[derive(Clone, Serialize)]
struct Row {
    check: String,
    result: Verdict,
    detail: String,
}

#[derive(Clone, Default, Serialize)]
pub struct Rows(Vec<Row>);

impl Rows {
    pub(super) fn add(&mut self, check: impl Into<String>, result: Verdict, detail: impl Into<String>) {
        self.0.push(Row { check: check.into(), result, detail: detail.into() });
    }

    pub fn table(&self) -> String {
        let rows = self.0.iter().map(|row| {
            let result = match row.result {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Survivable | Verdict::Failed => "FAILED",
            };
            [row.check.clone(), result.into(), row.detail.clone()]
        });
        terminal::table(&["CHECK", "RESULT", "DETAIL"], rows)
    }

    pub fn all_passed(&self) -> bool {
        self.0.iter().all(|row| matches!(row.result, Verdict::Ok | Verdict::Warning))
    }

    /// The first failure that no proxy could work with.
    pub(super) fn obstacle(&self) -> Option<String> {
        self.0.iter().find(|row| row.result == Verdict::Failed).map(|row| format!("{}: {}", row.check, row.detail))
    }
}
