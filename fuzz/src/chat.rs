//! Templates on edited conversations, and replies made of every family's markers.

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use castiron_model::{ChatOptions, ChatTemplate, Event, Message, Tokenizer, Tool};
use serde_json::{Value, json};

use crate::{
    check,
    samples::{self, pick},
    values::{Datum, Edit},
};

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::open(samples::project("fixtures/llama/model.gguf")).unwrap());

const VARIABLES: &str = "messages messages[0] messages[0].content messages[1].tool_calls tools ns ns.x item loop \
    self_call(item) range(99) 'é{}%s%Y' 1e300 none";
const FILTERS: &str = "tojson tojson string string list length join trim items reverse first last sort map select \
    indent format replace split batch slice default safe int float round dictsort unique sum chain zip pprint";
const METHODS: &str = "format join split splitlines replace strip count find startswith items keys values get title";
const OPERATORS: &str = "+ ~ * ** // % == < in and";
const KEYWORDS: &str = "indent separators sort_keys ensure_ascii attribute";

fn word(words: &str, index: u8) -> &str {
    words.split_whitespace().cycle().nth(index.into()).unwrap()
}

#[derive(Arbitrary, Debug)]
enum Expression {
    Variable(u8),
    Literal(Datum),
    List(Vec<Self>),
    Tuple(Box<[Self; 2]>),
    Map(Box<[Self; 2]>),
    Binary(u8, Box<[Self; 2]>),
    Slice(Box<[Self; 3]>),
    Filter(u8, Box<Self>, Vec<(Option<u8>, Self)>),
    Method(u8, Box<Self>, Vec<Self>),
    Time(Box<Self>),
}

impl Expression {
    fn source(&self) -> String {
        let all = |items: &[Self]| Vec::from_iter(items.iter().map(Self::source));
        match self {
            Self::Variable(name) => word(VARIABLES, *name).into(),
            Self::Literal(datum) => datum.json().to_string(),
            Self::List(items) => format!("[{}]", all(items).join(",")),
            Self::Tuple(pair) => format!("({})", all(&pair[..]).join(",")),
            Self::Map(pair) => format!("{{ {} }}", all(&pair[..]).join(":")),
            Self::Binary(name, pair) => format!("({})", all(&pair[..]).join(&format!(" {} ", word(OPERATORS, *name)))),
            Self::Slice(parts) => format!("({})[{}]", parts[0].source(), all(&parts[1..]).join("::")),
            Self::Filter(name, value, arguments) => {
                let keyword = |key: &Option<u8>| key.map_or(String::new(), |key| format!("{}=", word(KEYWORDS, key)));
                let arguments = Vec::from_iter(arguments.iter().map(|(key, value)| keyword(key) + &value.source()));
                format!("({} | {}({}))", value.source(), word(FILTERS, *name), arguments.join(","))
            }
            Self::Method(name, value, arguments) => {
                format!("({}).{}({})", value.source(), word(METHODS, *name), all(arguments).join(","))
            }
            Self::Time(format) => format!("strftime_now({})", format.source()),
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Statement {
    Print(Expression),
    Set(Expression),
    For(Expression, Box<Self>),
    Generation(Box<Self>),
    Text(String),
}

impl Statement {
    fn source(&self) -> String {
        match self {
            Self::Print(value) => format!("{{{{ {} }}}}", value.source()),
            Self::Set(value) => format!("{{% set ns.x = {} %}}", value.source()),
            Self::For(items, body) => format!("{{% for item in {} %}}{}{{% endfor %}}", items.source(), body.source()),
            Self::Generation(body) => format!("{{%- generation %}}{}{{% endgeneration +%}}", body.source()),
            Self::Text(text) => text.clone(),
        }
    }
}

fn conversation() -> Value {
    let properties = json!({"a": {"type": "string"}, "b": {"anyOf": [{"type": ["integer"]}, {"enum": ["1"]}]}});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    json!([
        [
            {"role": "user", "content": [{"type": "text", "text": crate::TEXT}]},
            {"role": "assistant", "reasoning": "hm", "tool_calls": [call]},
            {"role": "tool", "content": {"b": 1.5}},
        ],
        [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}],
    ])
}

fn edited(edits: &[Edit]) -> Option<(Vec<Message>, ChatOptions)> {
    let mut document = conversation();
    edits.iter().for_each(|edit| edit.apply(&mut document));
    let (messages, tools): (_, Vec<Tool>) = serde_json::from_value(document).ok()?;
    Some((messages, ChatOptions { tools, ..ChatOptions::default() }))
}

#[derive(Arbitrary, Debug)]
pub struct Template {
    statements: Vec<Statement>,
    edits: Vec<Edit>,
}

impl Template {
    pub fn run(&self) {
        const START: &str = "{% set ns = namespace(x=tools) %}{% macro self_call(x) %}{{ x }}{% endmacro %}";
        let source = String::from_iter(self.statements.iter().map(Statement::source));
        let template = check(ChatTemplate::new(&[START, &source].concat(), []));
        if let Some((template, (messages, options))) = template.zip(edited(&self.edits)) {
            check(template.encode(&TOKENIZER, &messages, &options));
        }
    }
}

/// What a template of each convention holds.
const SIGNS: [&str; 5] = [
    "<think><tool_call>",
    "<|channel><|tool_call>",
    "[THINK][TOOL_CALLS]",
    "<|start_header_id|>",
    "<|channel|><|message|>",
];
const PIECES: &str = "<think>~</think>~<tool_call>~</tool_call>~<function=f>~</function>~<parameter=a>~<parameter=b>~\
    </parameter>~<|channel>~thought\n~<channel|>~<|tool_call>call:f{~}<tool_call|>~<|\"|>~[THINK]~[/THINK]~[TOOL_CALLS]~\
    [CALL_ID]~[ARGS]~<|python_tag|>~<|start|>~<|channel|>~analysis~final~ to=functions.f~<|message|>~<|end|>~\
    {\"name\":\"f\"~,\"arguments\":~,\"parameters\":~{~}~[~]~\"~:~,~;~1~a~é~None~ ~\n";

#[derive(Arbitrary, Debug)]
pub struct Reply {
    convention: u8,
    has_grammar: bool,
    /// Each is a piece, or else a token.
    parts: Vec<Result<u8, u16>>,
    stops: Vec<(u8, u8)>,
    edits: Vec<Edit>,
}

impl Reply {
    /// Beside not failing, the reader must give a message that can be saved and read again.
    pub fn run(&self) {
        let (tokenizer, pieces) = (&*TOKENIZER, Vec::from_iter(PIECES.split('~')));
        let Some((_, options)) = edited(&self.edits) else { return };
        let stop = |&(first, second): &(u8, u8)| [*pick(&pieces, first), *pick(&pieces, second)].concat();
        let template = ChatTemplate::new(*pick(&SIGNS, self.convention), []).unwrap();
        let reader =
            template.reader(tokenizer, &[], &options).stopping_at(&Vec::from_iter(self.stops.iter().map(stop)));
        let Some(mut reader) = check(if self.has_grammar { reader.for_grammar(tokenizer) } else { Ok(reader) }) else {
            return;
        };
        let tokens = self.parts.iter().flat_map(|part| match *part {
            Ok(piece) => tokenizer.encode(*pick(&pieces, piece)).unwrap(),
            Err(token) => vec![u32::from(token % 400)],
        });
        let mut events: Vec<Event> = tokens.flat_map(|token| reader.push(tokenizer, token)).collect();
        events.extend(reader.finish());
        let mut message = Message::assistant("");
        events.iter().for_each(|event| message.append(event));
        assert_eq!(serde_json::from_value::<Message>(json!(message)).unwrap(), message);
    }
}
