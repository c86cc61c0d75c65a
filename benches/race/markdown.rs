//! Tables whose figures may be missing.

/// Stands for the figure of a part that failed or has not been run.
pub const MISSING: &str = "not measured";

/// Each row has its cells joined by `|`.
pub fn table(heading: &str, rows: impl IntoIterator<Item = String>) -> String {
    let rule = vec!["---"; heading.split('|').count()].join("|");
    [heading.to_owned(), rule].into_iter().chain(rows).map(|row| format!("| {} |\n", row.replace('|', " | "))).collect()
}

pub fn row(name: &str, cells: impl IntoIterator<Item = Option<String>>) -> String {
    cells.into_iter().fold(name.to_owned(), |row, cell| format!("{row}|{}", cell.as_deref().unwrap_or(MISSING)))
}

pub fn numbers(name: &str, digits: usize, figures: impl IntoIterator<Item = Option<f64>>) -> String {
    row(name, figures.into_iter().map(|figure| figure.map(|figure| format!("{figure:.digits$}"))))
}
