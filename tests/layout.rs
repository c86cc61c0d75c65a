//! The rules of the source's layout, which docs/architecture.md explains.

#![allow(clippy::unwrap_used, clippy::panic)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// A folder imports only from earlier rows.
const LAYERS: [&[&str]; 9] = [
    &["base"],
    &["policy"],
    &["health"],
    &["k8s"],
    &["telemetry"],
    &["upstream"],
    &["proxy", "node", "coordinator"],
    &["tools"],
    &["cli", "simulation", "compatibility"],
];

type ItemPath = Vec<String>;

#[test]
fn folders_import_only_from_lower_layers() {
    assert_eq!(Source::read().upward_imports(), [""; 0]);
}

#[test]
fn no_files_import_each_other() {
    assert_eq!(Source::read().cycles(), [""; 0]);
}

#[test]
fn one_name_means_one_type() {
    assert_eq!(Source::read().repeated_types(), [""; 0]);
}

/// The list needs `allow-invalid`, under which a rename would turn the lint off in silence.
#[test]
fn every_function_that_clippy_forbids_exists() {
    let source = Source::read();
    let paths: Vec<_> =
        include_str!("../clippy.toml").split('"').filter_map(|it| it.strip_prefix("leasegate::")).collect();
    let missing: Vec<_> = paths.iter().filter(|path| !source.has_function(path)).collect();
    assert!(!paths.is_empty() && missing.is_empty(), "clippy.toml lists {missing:?}");
}

#[test]
fn each_rule_finds_a_breach() {
    let source = Source::parse([
        ("base/mod.rs", "pub use self::disk::Stamp;"),
        ("base/disk.rs", "pub struct Stamp; impl Stamp { fn of() { super::port::bind() } }"),
        ("base/port.rs", "use super::Stamp; pub fn bind() {} #[cfg(test)] mod tests { use crate::node::Host; }"),
        ("node/mod.rs", "pub struct Stamp; pub struct Host;"),
        ("proxy/mod.rs", "fn run() { println!(\"{}\", crate::node::Host) }"),
    ]);
    assert_eq!(source.upward_imports(), ["proxy imports node"]);
    assert_eq!(source.cycles(), ["base::disk -> base::port -> base::disk"]);
    assert_eq!(source.repeated_types(), ["Stamp is in base::disk and node"]);
    assert!(source.has_function("base::Stamp::of") && !source.has_function("base::disk::read"));
}

/// Every file of `src`, by its module's path. Unit tests are left out, since they may use the mock.
struct Source(BTreeMap<ItemPath, Module>);

#[derive(Default)]
struct Module {
    types: Vec<String>,
    functions: BTreeSet<String>,
    /// The types that have an `impl` here.
    implemented: BTreeSet<String>,
    /// What each `use` binds.
    bindings: BTreeMap<String, ItemPath>,
    /// Every path in the file, but for re-exports.
    paths: Vec<ItemPath>,
}

impl Source {
    fn read() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let mut files = Vec::new();
        let mut folders = vec![root.clone()];
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().unwrap() {
                let path = entry.unwrap().path();
                let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
                if ["tests", "lib", "main"].contains(&path.file_stem().unwrap().to_str().unwrap()) {
                    continue;
                } else if path.is_dir() {
                    folders.push(path);
                } else if name.ends_with(".rs") {
                    files.push((name, std::fs::read_to_string(path).unwrap()));
                }
            }
        }
        Self::parse(files.iter().map(|(name, text)| (name.as_str(), text.as_str())))
    }

    fn parse<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let parse = |(name, text): (&str, &str)| {
            let path = name.trim_end_matches(".rs").split('/').filter(|part| *part != "mod");
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(text).unwrap());
            (path.map(String::from).collect(), module)
        };
        Self(files.into_iter().map(parse).collect())
    }

    /// The file that defines what `path` names in `from`, past any re-exports. `None` for another crate's item.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ItemPath> {
        let (first, rest) = path.split_first()?;
        let child = [from, std::slice::from_ref(first)].concat();
        let binding = self.0.get(from).and_then(|module| module.bindings.get(first));
        let enter = |module: &[String]| self.resolve(module, rest).or_else(|| Some(module.to_vec()));
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" => enter(from),
            "super" => enter(&from[..from.len() - 1]),
            _ if self.0.contains_key(&child) => enter(&child),
            _ => self.resolve(from, &[binding.filter(|target| target[0] != *first)?, rest].concat()),
        }
    }

    fn imports(&self, file: &ItemPath) -> BTreeSet<ItemPath> {
        let targets = self.0[file].paths.iter().filter_map(|path| self.resolve(file, path));
        targets.filter(|target| target != file && self.0.contains_key(target)).collect()
    }

    fn upward_imports(&self) -> Vec<String> {
        let layer = |path: &ItemPath| {
            let row = LAYERS.iter().position(|row| row.contains(&path[0].as_str()));
            row.unwrap_or_else(|| panic!("give `{}` a row in LAYERS", path[0]))
        };
        let mut found = Vec::new();
        for file in self.0.keys() {
            for target in self.imports(file) {
                if target[0] != file[0] && layer(&target) >= layer(file) {
                    found.push(format!("{} imports {}", file.join("::"), target.join("::")));
                }
            }
        }
        found
    }

    fn cycles(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut visited = BTreeSet::new();
        for file in self.0.keys() {
            self.find_cycles(file, &mut Vec::new(), &mut visited, &mut found);
        }
        found
    }

    fn find_cycles(
        &self,
        file: &ItemPath,
        chain: &mut Vec<String>,
        visited: &mut BTreeSet<String>,
        found: &mut Vec<String>,
    ) {
        let name = file.join("::");
        if let Some(start) = chain.iter().position(|earlier| *earlier == name) {
            found.push(format!("{} -> {name}", chain[start..].join(" -> ")));
        } else if visited.insert(name.clone()) {
            chain.push(name);
            for target in self.imports(file) {
                self.find_cycles(&target, chain, visited, found);
            }
            chain.pop();
        }
    }

    fn repeated_types(&self) -> Vec<String> {
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for (file, module) in &self.0 {
            for name in &module.types {
                places.entry(name).or_default().push(file.join("::"));
            }
        }
        places.retain(|_, files| files.len() > 1);
        places.iter().map(|(name, files)| format!("{name} is in {}", files.join(" and "))).collect()
    }

    fn has_function(&self, path: &str) -> bool {
        let path: ItemPath = path.split("::").map(String::from).collect();
        let Some(file) = self.resolve(&[], &path) else { return false };
        let [.., owner, name] = &path[..] else { return false };
        let module = &self.0[&file];
        module.functions.contains(name) && (file.last() == Some(owner) || module.implemented.contains(owner))
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree, is_reexport: bool) {
        let extended = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, path) = match tree {
            UseTree::Path(path) => return self.add_use(&extended(&path.ident), &path.tree, is_reexport),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(prefix, tree, is_reexport);
                }
                return;
            }
            UseTree::Name(name) if name.ident == "self" => (prefix.last().unwrap().clone(), prefix.to_vec()),
            UseTree::Name(name) => (name.ident.to_string(), extended(&name.ident)),
            UseTree::Rename(rename) => (rename.rename.to_string(), extended(&rename.ident)),
            UseTree::Glob(_) => return self.paths.push(prefix.to_vec()),
        };
        // A module that is only named is no import. The paths that go through it are.
        if !is_reexport && name.starts_with(char::is_uppercase) {
            self.paths.push(path.clone());
        }
        self.bindings.insert(name, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(_) => return,
            Item::Use(it) => return self.add_use(&[], &it.tree, !matches!(it.vis, syn::Visibility::Inherited)),
            Item::Struct(it) => self.types.push(it.ident.to_string()),
            Item::Enum(it) => self.types.push(it.ident.to_string()),
            Item::Trait(it) => self.types.push(it.ident.to_string()),
            Item::Type(it) => self.types.push(it.ident.to_string()),
            Item::Impl(it) if let syn::Type::Path(owner) = &*it.self_ty => {
                self.implemented.extend(owner.path.segments.last().map(|last| last.ident.to_string()));
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_signature(&mut self, signature: &syn::Signature) {
        self.functions.insert(signature.ident.to_string());
        visit::visit_signature(self, signature);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone name in lower case may be a variable that is called as a module is.
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_expr_call(&mut self, call: &syn::ExprCall) {
        if let syn::Expr::Path(function) = &*call.func
            && let Some(target) = function.path.get_ident().and_then(|name| self.bindings.get(&name.to_string()))
        {
            self.paths.push(target.clone());
        }
        visit::visit_expr_call(self, call);
    }

    /// A macro's arguments are not parsed, so paths are picked from their text.
    fn visit_macro(&mut self, call: &syn::Macro) {
        let text = call.tokens.to_string().replace(" :: ", "::");
        let words = text.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
        let paths = words.filter(|word| word.contains("::"));
        self.paths.extend(paths.map(|path| path.split("::").map(String::from).collect()));
    }
}
