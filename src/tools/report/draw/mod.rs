//! The parts of a self-contained page, shared by `report` and `compare`.

pub mod axes;
pub mod chart;
pub mod strip;

use maud::{DOCTYPE, Markup, PreEscaped, html};

/// `verdict` is a sentence, and whether it is good news.
pub fn page(title: &str, scope: &str, verdict: (&str, Option<bool>), body: Markup, notes: &[String]) -> String {
    let (verdict, good) = verdict;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) ": " (scope) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header { h1 { (title) } p { (scope) } }
                main {
                    p.verdict.good[good == Some(true)].bad[good == Some(false)] { (verdict) }
                    (body)
                }
                footer {
                    @for note in notes { p { (note) } }
                    p { "leasegate " (crate::base::version::IN_WORDS) }
                }
            }
        }
    };
    page.into_string()
}

/// The first word of each value is set large.
pub fn figures(figures: impl IntoIterator<Item = (&'static str, String)>) -> Markup {
    html! {
        dl.figures {
            @for (name, value) in figures {
                @let (figure, rest) = value.split_once(' ').unwrap_or((&value, ""));
                div { dt { (name) } dd { b { (figure) } " " (rest) } }
            }
        }
    }
}

pub fn table((header, rows): (Vec<&str>, Vec<Vec<String>>)) -> Markup {
    html! {
        div.scroll {
            table {
                thead { tr { @for cell in header { th scope="col" { (cell) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}
