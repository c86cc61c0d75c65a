//! Reads and edits a pod's JSON. Indexing a `Value` to write would panic on a pod of the wrong shape.

use serde_json::{Value, json};

pub fn each(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> + Clone {
    each(&pod["spec"]["initContainers"]).chain(each(&pod["spec"]["containers"]))
}

pub fn field<'a>(object: &'a mut Value, key: &str) -> &'a mut Value {
    if !object.is_object() {
        *object = json!({});
    }
    &mut object[key]
}

pub fn edit_list(object: &mut Value, key: &str, edit: impl FnOnce(&mut Vec<Value>)) {
    let list = field(object, key);
    let mut items = list.as_array_mut().map(std::mem::take).unwrap_or_default();
    edit(&mut items);
    *list = items.into();
}
