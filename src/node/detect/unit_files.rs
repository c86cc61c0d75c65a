//! Reads a service's command line from its unit file, drop-ins and environment files, where systemd cannot be asked.
//!
//! It knows only the plain forms. Whatever else could change the command line is refused by name.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::service::{UnitService, Variables, split};
use crate::node::client::{RUN_DIR, UNIT_PATH};
use crate::node::host::Host;

/// Each changes the variables, or what a path means.
const UNSUPPORTED: [&str; 7] =
    ["PassEnvironment", "UnsetEnvironment", "RootDirectory", "RootImage", "BindPaths", "BindReadOnlyPaths", "PAMName"];
/// What is here now says nothing about the next boot.
const VOLATILE: [&str; 3] = ["/run", "/var/run", "/tmp"];

/// `None` if the host has no such unit. leasegate's own environment file is left out.
pub fn service(host: &Host, unit: &str) -> Result<Option<UnitService>> {
    read(host, unit).with_context(|| {
        format!("cannot tell from its files how {unit} is started; run `leasegate install` on that host while it runs")
    })
}

fn read(host: &Host, unit: &str) -> Result<Option<UnitService>> {
    let Some(files) = files(host, unit)? else { return Ok(None) };
    refuse_default_environment(host)?;
    let mut found = ServiceSettings::default();
    let own_drop_in = host.drop_in(crate::node::client::Client::Kubelet);
    for (index, file) in files.iter().enumerate() {
        let follows_ours = index > 0 && file.file_name() > own_drop_in.file_name();
        for (key, value) in settings(&host.read_lossy(file)?, "[Service]") {
            let added = found.add(&key, &value, follows_ours);
            added.with_context(|| format!("{key} in {}", file.display()))?;
        }
    }
    let ServiceSettings { commands, mut variables, environment_files, working_directory } = found;
    for (file, is_optional) in &environment_files {
        ensure!(*is_optional || host.has(file), "its EnvironmentFile {} is missing", file.display());
        variables.extend(assignments(&host.read_lossy(file)?));
    }
    let [command] = &commands[..] else { bail!("it has {} ExecStart lines", commands.len()) };
    let service = UnitService { command: command.clone(), variables, real_arguments: None };
    let program = command.first().map_or("", |word| word.trim_start_matches(['-', '+', '!']));
    ensure!(
        Path::new(program).ends_with("kubelet") && !program.starts_with(['@', ':', '|']),
        "its ExecStart runs {program}, which may change the kubelet's flags"
    );
    let path_flags = ["--kubeconfig", "--config", "--config-dir", "--cert-dir", "--pod-manifest-path"];
    let arguments = service.arguments();
    let is_relative =
        |flag: &&str| super::service::last_flag(&arguments, flag).is_some_and(|path| !path.starts_with('/'));
    if let Some(flag) = path_flags.into_iter().find(is_relative).filter(|_| working_directory) {
        bail!("its {flag} depends on its WorkingDirectory");
    }
    Ok(Some(service))
}

#[derive(Default)]
struct ServiceSettings {
    commands: Vec<Vec<String>>,
    variables: Variables,
    /// Each, and whether it may be missing.
    environment_files: Vec<(PathBuf, bool)>,
    working_directory: bool,
}

impl ServiceSettings {
    fn add(&mut self, key: &str, value: &str, follows_ours: bool) -> Result<()> {
        match key {
            "ExecStart" if value.is_empty() => self.commands.clear(),
            "ExecStart" => {
                ensure!(!value.contains("$$") && !value.contains(" ; "), "it has a $$ or a second command");
                self.commands.push(words(value)?);
            }
            "Environment" if value.is_empty() => self.variables.clear(),
            "Environment" => self.variables.extend(words(value)?.iter().filter_map(|word| pair(word))),
            "EnvironmentFile" if follows_ours => bail!("it comes after leasegate's own, and could override it"),
            "ExecStartPre" if follows_ours && value.is_empty() => bail!("it would drop leasegate's own"),
            "EnvironmentFile" if value.is_empty() => self.environment_files.clear(),
            "EnvironmentFile" => {
                let file = PathBuf::from(plain(value.trim_start_matches('-'))?);
                if !file.starts_with(RUN_DIR) {
                    ensure!(file.is_absolute() && !value.contains(['*', '?', '[', '\\']), "{value} is no plain path");
                    ensure!(!VOLATILE.iter().any(|dir| file.starts_with(dir)), "{value} is written only at boot");
                    self.environment_files.push((file, value.starts_with('-')));
                }
            }
            "WorkingDirectory" => self.working_directory = !matches!(value, "" | "/"),
            _ => ensure!(!UNSUPPORTED.contains(&key) || value.is_empty(), "only systemd knows its effect"),
        }
        Ok(())
    }
}

fn words(value: &str) -> Result<Vec<String>> {
    let bare = value.replace("\\\\", "").replace("\\\"", "").replace("\\'", "");
    ensure!(!bare.contains('\\'), "it has an escape with a backslash");
    Ok(split(&plain(value)?))
}

fn plain(value: &str) -> Result<String> {
    if let Some((_, rest)) = value.replace("%%", "").split_once('%') {
        bail!("it has the specifier %{}", rest.chars().take(1).collect::<String>());
    }
    Ok(value.replace("%%", "%"))
}

/// The manager's own variables reach every service.
fn refuse_default_environment(host: &Host) -> Result<()> {
    let dirs = ["/etc/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd"].map(Path::new);
    let drop_ins = drop_ins(host, dirs.iter().map(|dir| dir.join("system.conf.d")))?;
    for file in dirs.iter().map(|dir| dir.join("system.conf")).chain(drop_ins) {
        let settings = settings(&host.read_lossy(&file)?, "[Manager]");
        let sets_flags = settings.iter().any(|(key, value)| key == "DefaultEnvironment" && value.contains("--"));
        ensure!(!sets_flags, "DefaultEnvironment in {} holds flags", file.display());
    }
    Ok(())
}

/// The unit file, then its drop-ins in the order that they apply.
fn files(host: &Host, unit: &str) -> Result<Option<Vec<PathBuf>>> {
    let mut places = UNIT_PATH.iter().map(|dir| Path::new(dir).join(unit));
    let Some(main) = places.find(|file| host.has(file) || host.link_target(file).is_some()) else { return Ok(None) };
    let target = host.resolve(&main);
    ensure!(host.has(&main) && target.ends_with(unit), "{} is a link to {}", main.display(), target.display());
    let dirs = [format!("{unit}.d"), "service.d".into()];
    let dirs = dirs.iter().flat_map(|name| UNIT_PATH.iter().map(move |dir| Path::new(dir).join(name)));
    Ok(Some(std::iter::once(main).chain(drop_ins(host, dirs)?).collect()))
}

/// In the order of their names. Of two with one name, that of the earlier directory counts.
fn drop_ins(host: &Host, dirs: impl Iterator<Item = PathBuf>) -> Result<Vec<PathBuf>> {
    let mut found = BTreeMap::new();
    for dir in dirs {
        let entries = match host.path(&dir).read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            entries => entries.with_context(|| format!("cannot read {}", dir.display()))?,
        };
        for name in entries.flatten().map(|entry| entry.file_name()) {
            if name.as_encoded_bytes().ends_with(b".conf") && !name.as_encoded_bytes().starts_with(b".") {
                found.entry(name.clone()).or_insert(dir.join(name));
            }
        }
    }
    Ok(found.into_values().collect())
}

fn settings(text: &str, wanted_section: &str) -> Vec<(String, String)> {
    let mut settings = Vec::new();
    let mut section = "";
    let mut whole = String::new();
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    for line in lines.filter(|line| !line.starts_with(['#', ';'])).chain([""]) {
        match line.strip_suffix('\\') {
            Some(start) => whole.extend([start, " "]),
            None if whole.is_empty() && line.starts_with('[') => section = line,
            None => settings.extend(pair(&(std::mem::take(&mut whole) + line)).filter(|_| section == wanted_section)),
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
                // In double quotes, a backslash escapes only what would otherwise be special.
                (Some('"'), '\\') if chars.peek().is_some_and(|next| !"\"\\`$\n".contains(*next)) => value.push(c),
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
        let unit_file = host.path(UNIT_DIR).join("kubelet.service");
        std::fs::create_dir_all(host.path(UNIT_DIR)).unwrap();
        let damaged = |text: &'static str| crate::base::fuzz::mutations([text.as_bytes()], 2000);
        let mut read = 0;
        for (unit, environment) in damaged(UNIT).zip(damaged(ENVIRONMENT)) {
            let text = |bytes| format!("First=1\n{}", String::from_utf8_lossy(bytes));
            assert_eq!(settings(&format!("[Service]\n{}", text(&unit)), "[Service]")[0], ("First".into(), "1".into()));
            assert_eq!(assignments(&text(&environment))[0], ("First".into(), "1".into()));
            std::fs::write(&unit_file, &unit).unwrap();
            std::fs::write(host.path("/env"), &environment).unwrap();
            // A variable's name goes into the environment file that `install` writes.
            let Ok(Some(service)) = service(&host, "kubelet.service") else { continue };
            assert!(
                service
                    .variable_for_kubeconfig()
                    .is_none_or(|name| !name.is_empty() && !name.contains(['=', '\n', '"', '$']))
            );
            read += 1;
        }
        assert!(read > 200, "{read}");
    }

    #[test]
    fn a_comment_inside_a_continued_setting_does_not_end_it() {
        let found = settings("[Service]\nExecStart=/k \\\n# --old \\\n  --new=5%% \\", "[Service]");
        assert_eq!(words(&found[0].1).unwrap(), ["/k", "--new=5%"]);
    }
}
