//! Reads a service's command line from its unit file, drop-ins and environment files, as systemd builds it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::node::client::{RUN_DIR, UNIT_PATH};
use crate::node::host::Host;

pub struct UnitService {
    pub words: Vec<CommandWord>,
    pub variables: BTreeMap<String, String>,
}

/// One word of `ExecStart`, and the arguments that it stands for.
pub struct CommandWord {
    /// Set if the word is `$NAME`, which systemd splits into any number of arguments.
    pub variable: Option<String>,
    pub arguments: Vec<String>,
}

/// `None` if the host has no such unit. leasegate's own environment file is left out.
pub fn service(host: &Host, unit: &str) -> Result<Option<UnitService>> {
    let Some(files) = files(host, unit) else { return Ok(None) };
    let mut command = String::new();
    let mut variables = BTreeMap::new();
    let mut environment_files = Vec::new();
    for file in files {
        for (key, value) in settings(&host.read_lossy(&file)?) {
            match key.as_str() {
                "ExecStart" => command = value,
                "Environment" if value.is_empty() => variables.clear(),
                "Environment" => variables.extend(split(&value).iter().filter_map(|word| pair(word))),
                "EnvironmentFile" if value.is_empty() => environment_files.clear(),
                "EnvironmentFile" => environment_files.push(PathBuf::from(value.trim_start_matches('-'))),
                _ => {}
            }
        }
    }
    for file in environment_files.iter().filter(|file| !file.starts_with(RUN_DIR)) {
        variables.extend(assignments(&host.read_lossy(file)?));
    }
    Ok(Some(UnitService {
        words: split(&command).into_iter().map(|word| expand(word, &variables)).collect(),
        variables,
    }))
}

/// The unit file, then its drop-ins in the order that they apply.
fn files(host: &Host, unit: &str) -> Option<Vec<PathBuf>> {
    let main = UNIT_PATH.iter().map(|dir| Path::new(dir).join(unit)).find(|file| host.has(file))?;
    let mut drop_ins = BTreeMap::new();
    for dir in UNIT_PATH.iter().rev().map(|dir| Path::new(dir).join(format!("{unit}.d"))) {
        let names = host.path(&dir).read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
        let names = names.filter(|name| name.as_encoded_bytes().ends_with(b".conf"));
        drop_ins.extend(names.map(|name| (name.clone(), dir.join(name))));
    }
    Some(std::iter::once(main).chain(drop_ins.into_values()).collect())
}

fn settings(text: &str) -> Vec<(String, String)> {
    let mut settings = Vec::new();
    let mut whole = String::new();
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    for line in lines.filter(|line| !line.starts_with(['#', ';'])).chain([""]) {
        match line.strip_suffix('\\') {
            Some(start) => whole.extend([start, " "]),
            None => settings.extend(pair(&(std::mem::take(&mut whole) + line).replace("%%", "%"))),
        }
    }
    settings
}

fn pair(text: &str) -> Option<(String, String)> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into()))
}

/// An environment file's variables. A value may be quoted, and may then span lines.
fn assignments(text: &str) -> Vec<(String, String)> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut chars = text.chars().peekable();
    let mut found = Vec::new();
    while chars.peek().is_some() {
        let name: String = std::iter::from_fn(|| chars.next_if(|c| !matches!(c, '=' | '\n'))).collect();
        if name.trim_start().starts_with(['#', ';']) || chars.next_if_eq(&'=').is_none() {
            chars.find(|&c| c == '\n');
            continue;
        }
        // A quote in the middle of a bare value is an ordinary character.
        let mut value = String::new();
        let mut quote = None;
        let mut bare = false;
        while let Some(c) = chars.next() {
            match (quote, c) {
                (None, '\n') => break,
                (None, '"' | '\'') if !bare => quote = Some(c),
                (Some(open), _) if open == c => quote = None,
                (None | Some('"'), '\\') => value.extend(chars.next().filter(|&c| c != '\n')),
                _ => {
                    bare |= quote.is_none() && !c.is_whitespace();
                    value.push(c);
                }
            }
        }
        found.push((name.trim().into(), value));
    }
    found
}

fn expand(word: String, variables: &BTreeMap<String, String>) -> CommandWord {
    let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if let Some(name) = word.strip_prefix('$').filter(is_name) {
        let arguments = variables.get(name).map(|value| split(value)).unwrap_or_default();
        return CommandWord { variable: Some(name.into()), arguments };
    }
    let word = variables.iter().fold(word, |word, (name, value)| word.replace(&format!("${{{name}}}"), value));
    CommandWord { variable: None, arguments: vec![word] }
}

fn split(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None, _) if c.is_whitespace() => words.extend(word.take()),
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (_, '\\') => word.get_or_insert_default().extend(chars.next()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::client::UNIT_DIR;

    #[test]
    fn environment_values_may_be_quoted_continued_or_commented_out() {
        let text = "\u{feff}# A=\"no\r\nA=\"--x=1 \\\r\n--y=2\r\n--z=\\\"a b\\\"\"\r\n\r\nnoise\nB = --w='c d'\nC=";
        let found: Vec<_> = assignments(text).into_iter().map(|(name, value)| (name, split(&value))).collect();
        let words = |words: &[&str]| words.iter().map(|word| word.to_string()).collect::<Vec<_>>();
        let expected = [("A", words(&["--x=1", "--y=2", "--z=a b"])), ("B", words(&["--w=c d"])), ("C", vec![])];
        assert_eq!(found, expected.map(|(name, words)| (name.to_string(), words)));
    }

    #[test]
    fn no_damaged_unit_or_environment_file_panics_or_costs_an_earlier_setting() {
        const UNIT: &str = "[Service]\nEnvironment=\"A=--kubeconfig=/k --x=5%%\" B='b c'\nEnvironmentFile=-/env\n\
                            # note \\\nExecStart=\nExecStart=/usr/bin/kubelet $A \\\n  --b=${B} $C \"d\\\"e\"\n";
        const ENVIRONMENT: &str = "# C=no\r\nC=\"--y=1 \\\r\n--z='a b'\"\r\nB = ${A}\n";
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(Some(root.path())).unwrap();
        let unit_file = host.path(UNIT_DIR).join("k.service");
        std::fs::create_dir_all(host.path(UNIT_DIR)).unwrap();
        let damaged = |text: &'static str| crate::base::fuzz::mutations([text.as_bytes()], 2000);
        let mut read = 0;
        for (unit, environment) in damaged(UNIT).zip(damaged(ENVIRONMENT)) {
            let text = |bytes| format!("First=1\n{}", String::from_utf8_lossy(bytes));
            assert_eq!(settings(&text(&unit))[0], ("First".into(), "1".into()));
            assert_eq!(assignments(&text(&environment))[0], ("First".into(), "1".into()));
            std::fs::write(&unit_file, &unit).unwrap();
            std::fs::write(host.path("/env"), &environment).unwrap();
            // A variable's name goes into the environment file that `install` writes.
            let Ok(Some(UnitService { words, .. })) = service(&host, "k.service") else { continue };
            let mut variables = words.iter().filter_map(|word| word.variable.as_ref());
            assert!(variables.all(|name| !name.is_empty() && !name.contains(['=', '\n', '"', '$'])));
            read += 1;
        }
        assert!(read > 1000, "{read}");
    }

    #[test]
    fn a_comment_inside_a_continued_setting_does_not_end_it() {
        let found = settings("[Service]\nExecStart=/k \\\n# --old \\\n  --new=5%% \\");
        assert_eq!(split(&found[0].1), ["/k", "--new=5%"]);
    }
}
