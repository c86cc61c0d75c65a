//! `demo`.

use crate::*;

#[tokio::test]
async fn the_demo_stalls_the_direct_side_three_times_and_the_proxied_side_never() {
    let mut demo = BackgroundCommand::start(&["demo"]);
    demo.until_output("stdout", "+1").await;
    let status = tokio::time::timeout(WAIT_LIMIT * 4, demo.child.wait()).await.unwrap().unwrap();

    let text = demo.read("stdout");
    assert!(status.success() && demo.read("stderr").is_empty(), "{text}{}", demo.read("stderr"));
    assert!(text.contains("SIMULATED") && text.contains("The proxy did better") && !text.contains('\x1b'), "{text}");
    let longest_stalls = |name: &str| -> Vec<usize> {
        let rows = text.lines().filter_map(|line| line.trim().strip_prefix(name)?.split_whitespace().next());
        rows.filter(|row| row.starts_with(['#', '.'])).map(|row| row.split('#').map(str::len).max().unwrap()).collect()
    };
    let direct = longest_stalls("direct ");
    let proxied = longest_stalls("leasegate ");
    // A cell is a third of a second.
    assert!(direct.len() == 3 && direct[0] > 10 && direct[1] > 10 && direct[2] > 30, "{text}");
    assert!(proxied.len() == 3 && proxied.iter().all(|cells| *cells < 8), "{text}");
    assert_eq!(fs::read_dir(demo.dir.path().join("tmp")).unwrap().count(), 0);
}

#[tokio::test]
async fn the_demo_cleans_up_on_ctrl_c_and_keeps_its_narration_out_of_json() {
    let mut demo = BackgroundCommand::start(&["demo", "--json"]);
    demo.until_output("stderr", "1/3").await;
    assert_eq!((demo.interrupt().await, demo.read("stdout").as_str()), (Some(130), ""));
    assert_eq!(fs::read_dir(demo.dir.path().join("tmp")).unwrap().count(), 0);
}
