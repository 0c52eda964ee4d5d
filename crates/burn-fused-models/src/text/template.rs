//! Chat templates, rendered as transformers renders them.

use super::Message;
use minijinja::{
    Environment, Error, ErrorKind, Value, context, syntax::SyntaxConfig, value::Kwargs,
};
use regex::Regex;
use std::collections::BTreeMap;

/// The text of a chat that awaits the answer.
pub fn render(
    template: &str,
    messages: &[Message],
    special_tokens: &BTreeMap<&str, String>,
) -> Result<String, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    jinja.add_filter("tojson", to_json);

    // That block marks the assistant's text for training. Otherwise it is only a scope.
    let generation =
        Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").map_err(invalid)?;
    // Jinja reads every line ending as "\n".
    let template = generation.replace_all(template, "${1}with${2}").replace("\r\n", "\n");
    let turn = |message: &Message| context! { role => message.role.as_str(), content => message.content.as_str() };
    let variables = context! {
        messages => messages.iter().map(turn).collect::<Vec<_>>(),
        tools => (),
        documents => (),
        add_generation_prompt => true,
        ..Value::from(special_tokens.clone())
    };
    jinja.render_str(&template, variables)
}

/// Python's `json.dumps`. MiniJinja's own filter escapes for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson's ensure_ascii is not supported"));
    }
    options.assert_all_used()?;
    let spaces = " ".repeat(indent.unwrap_or(0));
    let (mut bytes, layout) =
        (Vec::new(), serde_json::ser::PrettyFormatter::with_indent(spaces.as_bytes()));
    let mut writer = serde_json::Serializer::with_formatter(&mut bytes, layout);
    serde::Serialize::serialize(value, &mut writer).map_err(invalid)?;
    let lines = String::from_utf8(bytes).map_err(invalid)?;
    // A string's own line breaks are escaped, so these are all the layout's.
    Ok(if indent.is_some() { lines } else { lines.replace(",\n", ", ").replace('\n', "") })
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
