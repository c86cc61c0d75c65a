//! Has kube find and merge the kubeconfig, and evens out what kube reads otherwise than kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Config;
use kube::config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError};
use secrecy::{ExposeSecret, SecretString};

pub async fn load(file: Option<&Path>, context: Option<&str>) -> Result<Config> {
    let files = file.map_or_else(default_files, |file| vec![file.to_owned()]);
    if files.is_empty() {
        let missing = "found no kubeconfig in $KUBECONFIG or ~/.kube/config; name one with --kubeconfig";
        return Config::incluster().ok().filter(|_| context.is_none()).context(missing);
    }
    let unusable = |files: &[PathBuf]| {
        let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        format!("cannot use the kubeconfig {}", names.join(":"))
    };
    let mut merged = Kubeconfig::default();
    for file in &files {
        let read = Kubeconfig::read_from(file).and_then(|next| merged.merge(normalise(next)));
        merged = read.map_err(without_quotations).with_context(|| unusable(std::slice::from_ref(file)))?;
    }
    select(merged, context).await.with_context(|| unusable(&files))
}

/// kubectl passes over a file of the list that does not exist.
fn default_files() -> Vec<PathBuf> {
    let files = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
    };
    files.into_iter().filter(|file| file.exists()).collect()
}

async fn select(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<Config> {
    let names: Vec<_> = kubeconfig.contexts.iter().map(|context| context.name.as_str()).collect();
    ensure!(!names.is_empty(), "it has no contexts; name an administrator's kubeconfig");
    let wanted = context.or(kubeconfig.current_context.as_deref());
    let choice = || format!("give --context, with one of: {}", names.join(", "));
    let wanted = wanted.with_context(|| format!("it has no `current-context`; {}", choice()))?;
    ensure!(names.contains(&wanted), "it has no context named `{wanted}`; {}", choice());
    let options = KubeConfigOptions { context: Some(wanted.into()), ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(without_quotations)
}

fn normalise(mut kubeconfig: Kubeconfig) -> Kubeconfig {
    // To kubectl an empty value is none. kube has already made a directory of an empty path.
    let unset = |field: &mut Option<String>| _ = field.take_if(|text| text.is_empty());
    let unset_path = |field: &mut Option<String>| _ = field.take_if(|path| path.is_empty() || path.ends_with('/'));
    let unwrap_lines = |data: &mut Option<String>| {
        *data = data.take().map(|text| text.split_whitespace().collect());
        unset(data);
    };
    unset(&mut kubeconfig.current_context);
    kubeconfig.kind = None;
    kubeconfig.api_version = None;
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|entry| entry.cluster.as_mut()) {
        unset(&mut cluster.tls_server_name);
        unset_path(&mut cluster.certificate_authority);
        unwrap_lines(&mut cluster.certificate_authority_data);
        if let Some(server) = cluster.server.as_mut().filter(|server| !server.contains("://")) {
            server.insert_str(0, "https://");
        }
    }
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|entry| entry.auth_info.as_mut()) {
        for field in [&mut user.username, &mut user.impersonate, &mut user.impersonate_uid] {
            unset(field);
        }
        for path in [&mut user.client_certificate, &mut user.client_key, &mut user.token_file] {
            unset_path(path);
        }
        unwrap_lines(&mut user.client_certificate_data);
        user.client_key_data = tidy_secret(user.client_key_data.take());
        user.token =
            tidy_secret(user.token.take()).filter(|_| !user.token_file.iter().any(|at| Path::new(at).exists()));
        // kubectl runs no plugin for a user that has a certificate, and always shows what a plugin prints.
        user.exec.take_if(|_| user.client_certificate.is_some() || user.client_certificate_data.is_some());
        if let Some(exec) = &mut user.exec {
            exec.interactive_mode = Some(ExecInteractiveMode::IfAvailable);
        }
    }
    kubeconfig
}

fn tidy_secret(secret: Option<SecretString>) -> Option<SecretString> {
    let text: String = secret?.expose_secret().split_whitespace().collect();
    (!text.is_empty()).then(|| text.into())
}

/// The parser's own message quotes the file, which may hold a key.
fn without_quotations(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(cause) => {
            let place = cause.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            anyhow!("it is not a valid kubeconfig{place}; `kubectl config view` says more")
        }
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        other => anyhow!("{other}"),
    }
}
