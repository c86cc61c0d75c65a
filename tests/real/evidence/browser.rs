//! The page of `report --html`, laid out by a real browser.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use support::sample;

use crate::lab::binary;

/// The page may run no script, so this one measures it from outside its frame.
const PROBE: &str = r#"<iframe src="report.html" width="WIDTH" height="900" onload="
const view = this.contentWindow, page = view.document, all = query => [...page.querySelectorAll(query)];
const boxes = all('svg text').map(text => text.getBoundingClientRect()), chart = all('svg')[0].getBoundingClientRect();
const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const light = colour => colour.match(/\d+/g).slice(0, 3).reduce((sum, part) => sum + part / 765, 0);
const paper = light(view.getComputedStyle(page.body).backgroundColor);
const contrasts = (query, paint) => Math.abs(light(view.getComputedStyle(all(query)[0])[paint]) - paper) > 0.3;
document.body.textContent = JSON.stringify({
  dark: paper < 0.5,
  contrast: [contrasts('h3', 'color'), contrasts('.duration', 'fill'), contrasts('.dots', 'stroke'), contrasts('rect.failed', 'fill')],
  fetched: view.performance.getEntriesByType('resource').length + all('script, link, img, [src]').length,
  overlaps: boxes.filter((a, i) => boxes.slice(0, i).some(b => touch(a, b))).length,
  clipped: boxes.filter(box => box.left < chart.left || box.right > chart.right || box.height < 9).length,
  scrolls: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  scale: all('.duration').map(text => text.textContent),
  lanes: all('.lane').length,
  failures: all('rect.failed').filter(rect => rect.getBoundingClientRect().width >= 2).length,
  marks: all('a.mark').filter(mark => page.querySelector(mark.getAttribute('href'))).length,
});"></iframe>"#;

#[test]
fn two_weeks_are_legible_offline_in_light_and_dark_on_wide_and_narrow_screens() {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("browser");
    let _ = fs::remove_dir_all(&dir);
    sample::write(&dir, 14 * sample::DAY);
    let report =
        Command::new(binary()).args(["report", "--state-dir", ".", "--html", "report.html"]).current_dir(&dir).output();
    assert!(report.unwrap().status.success());
    fs::remove_dir_all(dir.join("journal")).unwrap();
    assert!(fs::metadata(dir.join("report.html")).unwrap().len() < 200_000);

    for (dark, width) in [(false, "1280"), (true, "400")] {
        fs::write(dir.join("probe.html"), PROBE.replace("WIDTH", width)).unwrap();
        // A network namespace of its own keeps the browser offline.
        let mut chromium = Command::new("timeout");
        chromium.args("120 unshare --net chromium --headless --no-sandbox --disable-gpu --dump-dom".split(' '));
        chromium.args(["--allow-file-access-from-files", "--user-data-dir=profile", "probe.html"]);
        chromium.arg(format!("--blink-settings=preferredColorScheme={}", u8::from(!dark)));
        let output = chromium.current_dir(&dir).env("HOME", &dir).output().unwrap();
        let dom = String::from_utf8(output.stdout).unwrap();
        let body = dom.split(['<', '>']).find_map(|text| serde_json::from_str::<Value>(text).ok());
        let measured = body.unwrap_or_else(|| panic!("{dom}\n{}", String::from_utf8_lossy(&output.stderr)));
        let expected = json!({
            "dark": dark, "contrast": [true, true, true, true], "fetched": 0, "overlaps": 0, "clipped": 0, "scrolls": false,
            "scale": ["1 ms", "10 ms", "100 ms", "1 s", "10 s"], "lanes": 3, "failures": 5, "marks": 14,
        });
        assert_eq!(measured, expected);
    }
}
