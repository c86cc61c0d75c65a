//! Puts the stored figures between the markers of docs/performance.md.

use std::fs;
use std::path::Path;

use crate::markdown::MISSING;
use crate::{plot, results, tables, targets, trial};

/// Unless `even_with_gaps`, a table that lacks a figure is left as it is.
pub fn write(even_with_gaps: bool) {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let mut page = fs::read_to_string(docs.join("performance.md")).unwrap();
    for (name, table) in tables::all().into_iter().chain([("targets", targets::table())]) {
        let marker = format!("<!-- race: {name} -->\n");
        let start = page.find(&marker).unwrap_or_else(|| panic!("the page lacks {marker}")) + marker.len();
        let length = page[start..].find("<!-- end -->").unwrap();
        let wanted = even_with_gaps || !table.contains(MISSING);
        if wanted {
            page.replace_range(start..start + length, &format!("\n{table}\n"));
        }
        if wanted || name == "targets" {
            println!("{name}:\n{table}");
        }
    }
    // Only the figures of a full-sized run of an optimised build are published.
    let destination = if trial::or(cfg!(debug_assertions), true) { results::dir() } else { docs };
    fs::create_dir_all(&destination).unwrap();
    fs::write(destination.join("performance.md"), page).unwrap();
    if let Some(plot) = plot::draw() {
        fs::write(destination.join("performance.svg"), plot).unwrap();
    }
    println!("The page is in {}", destination.display());
}
