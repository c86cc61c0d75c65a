//! A service's command line, and the variables that fill it in.

use std::collections::BTreeMap;

pub type Variables = BTreeMap<String, String>;

pub struct UnitService {
    /// The words of `ExecStart`.
    pub command: Vec<String>,
    pub variables: Variables,
    /// Those of its running process.
    pub real_arguments: Option<Vec<String>>,
}

impl UnitService {
    pub fn arguments(&self) -> Vec<String> {
        self.real_arguments.clone().unwrap_or_else(|| self.command.iter().flat_map(|word| self.expand(word)).collect())
    }

    /// The first `$VARIABLE` that no `--kubeconfig` follows. One that is added to its value is then the last.
    pub fn variable_for_kubeconfig(&self) -> Option<String> {
        let names_kubeconfig = |word: &String| self.expand(word).iter().any(|it| it.starts_with("--kubeconfig"));
        let last = self.command.iter().rposition(names_kubeconfig).unwrap_or(0);
        self.command.iter().skip(last).find_map(|word| variable(word)).map(String::from)
    }

    /// systemd splits `$NAME` into any number of arguments, and leaves `${NAME}` in one.
    fn expand(&self, word: &str) -> Vec<String> {
        let value = |name: &str| self.variables.get(name).map_or("", String::as_str);
        if let Some(name) = variable(word) {
            return split(value(name));
        }
        let mut parts = word.split("${");
        let start = parts.next().unwrap_or_default().to_owned();
        let fill = |part: &str| {
            part.split_once('}').map_or(format!("${{{part}"), |(name, rest)| value(name).to_owned() + rest)
        };
        vec![start + &parts.map(fill).collect::<String>()]
    }
}

pub fn variable(word: &str) -> Option<&str> {
    word.strip_prefix('$')
        .filter(|name| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
}

/// Splits at spaces outside quotes.
pub fn split(text: &str) -> Vec<String> {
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

/// The value of `--name=VALUE` or `--name VALUE`. Kubernetes programs take the last one, and `_` for `-` in its name.
pub fn last_flag<'a>(arguments: &'a [impl AsRef<str>], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| {
        let (flag, value) =
            argument.as_ref().split_once('=').map_or((argument.as_ref(), None), |(flag, value)| (flag, Some(value)));
        (flag.replace('_', "-") == name).then(|| value.or(arguments.get(index + 1).map(AsRef::as_ref)))?
    })
}
