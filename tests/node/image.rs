use std::collections::BTreeMap;
use std::io::Read;
use std::process::Command;

use serde_json::Value;

use crate::fixture::{CommandResult, LEASEGATE};

fn unpack(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for mut entry in tar::Archive::new(archive).entries().unwrap().map(Result::unwrap) {
        let name = entry.path().unwrap().display().to_string();
        entry.read_to_end(files.entry(name).or_default()).unwrap();
    }
    files
}

#[test]
fn the_archive_is_the_same_each_time_and_holds_the_binary_as_the_containerfile_does() {
    let dir = tempfile::tempdir().unwrap();
    CommandResult::of(Command::new(LEASEGATE).args(["image", "--output", "a.tar"]).current_dir(&dir))
        .succeeds(&["sha256:"]);
    let archive = std::fs::read(dir.path().join("a.tar")).unwrap();
    assert!(archive == crate::fixture::output_of(Command::new(LEASEGATE).args(["image", "--output", "-"])).stdout);

    let files = unpack(&archive);
    let blob = |descriptor: &Value| {
        let bytes = &files[&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))];
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(
            (&descriptor["digest"], &descriptor["size"]),
            (&format!("sha256:{hex}").into(), &bytes.len().into())
        );
        bytes
    };
    let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
    let entry = &json(&files["index.json"])["manifests"][0];
    assert_eq!(
        entry["annotations"]["io.containerd.image.name"],
        concat!("localhost/leasegate:", env!("CARGO_PKG_VERSION"))
    );
    let manifest = json(blob(entry));
    assert!(unpack(blob(&manifest["layers"][0])) == [("leasegate".into(), std::fs::read(LEASEGATE).unwrap())].into());

    let config = &json(blob(&manifest["config"]))["config"];
    let containerfile = include_str!("../../deploy/Containerfile");
    for line in [format!("ENTRYPOINT {}", config["Entrypoint"]), format!("ENV {}", config["Env"][0].as_str().unwrap())]
    {
        assert!(containerfile.lines().any(|found| found == line), "{line}");
    }
}

#[test]
fn binaries_of_two_architectures_make_one_image_and_two_of_one_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    for (name, machine) in [("amd64", 62u16), ("arm64", 183)] {
        // 64 bits, little-endian, version 1.
        let mut header = [b"\x7fELF\x02\x01\x01".as_slice(), &[0; 57]].concat();
        header[18..20].copy_from_slice(&machine.to_le_bytes());
        std::fs::write(dir.path().join(name), header).unwrap();
    }
    let image = |second: &str| {
        let args = ["image", "--output", "a.tar", "--binary", "amd64", "--binary", second];
        CommandResult::of(Command::new(LEASEGATE).args(args).current_dir(&dir))
    };
    image("amd64").fails(&["two of the binaries", "amd64"]);
    image("arm64").succeeds(&[]);
    let files = unpack(&std::fs::read(dir.path().join("a.tar")).unwrap());
    let json = |name: &str| serde_json::from_slice::<Value>(&files[name]).unwrap();
    let digest = json("index.json")["manifests"][0]["digest"].as_str().unwrap().replace(':', "/");
    let list = json(&format!("blobs/{digest}"));
    assert_eq!([0, 1].map(|at| &list["manifests"][at]["platform"]["architecture"]), ["amd64", "arm64"]);
}

#[test]
fn a_bad_name_or_place_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let image = |args: &[&str]| CommandResult::of(Command::new(LEASEGATE).arg("image").args(args).current_dir(&dir));
    for name in ["untagged", "host:5000/untagged", "Upper:1", "a\"b:1"] {
        image(&["--output", "a.tar", "--name", name]).fails(&["name and a tag"]);
    }
    image(&["--output", "missing/a.tar"]).fails(&["cannot write missing/a.tar"]);
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}
