//! `castiron chat`

mod input;

use std::{fs, path::PathBuf};

use castiron::{ChatTemplate, Conversation, Error, Finish, Message, Prompt, Settings, ToolCall, graph};

use self::input::{Input, Typed};
use crate::{
    Result,
    generation::GenerationArgs,
    loading::{self, LoadArgs, MODEL_HELP},
    output,
    prompt::{ChatArgs, NO_TEMPLATE},
    terminal,
};

pub const HELP: &str = "\
/retry       Answer the last message again
/undo        Forget the last message and its answer
/clear       Start over
/save FILE   Write the conversation, which --messages reads
/exit        Leave, as Ctrl-D does

Alt-Enter, Ctrl-O or a backslash at the end starts a new line, and pasted text keeps its lines.
Ctrl-C stops a reply. Up and Ctrl-R bring back what you typed.";

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Keep what you type in this file, for later chats [default: only until you leave]
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    load: LoadArgs,
}

struct Session {
    conversation: Conversation,
    /// In place of the model's own.
    template: Option<ChatTemplate>,
    settings: Settings,
    input: Input,
}

pub fn main(args: Args) -> Result {
    let (chat, settings) = (args.chat.read()?, args.generation.settings()?);
    let model = loading::load(&args.model, &args.load.options())?;
    let template = chat.template(model.tokenizer())?;
    if template.is_none() && matches!(model.chat_template(), Err(Error::NoChatTemplate)) {
        return Err(NO_TEMPLATE.into());
    }
    let mut conversation = model.conversation();
    conversation.options = chat.options;
    let mut session = Session { conversation, template, settings, input: Input::new(args.history)? };
    // A setting that cannot be met is better refused now than after each message.
    model
        .reply(session.prompt(&[Message::user(".")])?, &Settings { max_tokens: Some(0), ..session.settings.clone() })?;
    *session.conversation.messages_mut() = chat.messages;
    if terminal::input_is_typed() {
        let (name, context) = (terminal::printable(&model.info().name), model.context());
        terminal::dimmed(format_args!("{name} on {}, context {context}. /help lists the commands.\n", model.device()));
    }
    session.run()
}

impl Session {
    fn run(&mut self) -> Result {
        let awaits_answer = |last: &Message| ["user", "tool"].contains(&last.role.as_str());
        if self.conversation.messages().last().is_some_and(awaits_answer) {
            self.answer().or_else(survive)?;
        }
        loop {
            let text = match self.input.text("> ")? {
                Typed::Text(text) => text,
                Typed::Dropped => {
                    terminal::dimmed("Ctrl-D or /exit leaves.\n");
                    continue;
                }
                Typed::End => return Ok(()),
            };
            let (word, rest) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
            let result = match (word, rest.trim()) {
                ("", _) => Ok(()),
                ("/exit" | "/quit" | "/bye", "") => return Ok(()),
                ("/help" | "/?", "") => {
                    terminal::note(HELP);
                    Ok(())
                }
                ("/clear", "") => self.clear(),
                ("/undo", "") => self.undo(),
                ("/retry", "") => self.retry(),
                ("/save", path) => self.save(path),
                (_, "") if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                    Err(format!("there is no command {word}; /help lists them").into())
                }
                _ => self.say(text),
            };
            result.or_else(survive)?;
        }
    }

    /// After an error, the message is forgotten.
    fn say(&mut self, text: String) -> Result {
        self.conversation.push(Message::user(text));
        self.answer().inspect_err(|_| drop(self.take_last_turn()))
    }

    /// Replies, and again for as long as the model calls tools and the user gives their results.
    fn answer(&mut self) -> Result {
        loop {
            let prompt = self.prompt(&self.conversation.messages())?;
            let mut events = match self.conversation.reply_to(prompt, &self.settings) {
                Err(error @ Error::PromptTooLong { .. }) => match self.make_room(&error.to_string())? {
                    true => continue,
                    false => return Err(error.into()),
                },
                reply => reply?.events(),
            };
            self.input.interruptible(events.canceller(), || output::stream(&mut events))?;
            if terminal::input_is_typed() {
                terminal::dimmed(format_args!("{}\n\n", output::counts(&events)));
            }
            if events.finish() == Some(Finish::Context) {
                let cut = self.conversation.messages_mut().pop();
                if self.make_room("the reply was cut off")? {
                    continue;
                }
                self.conversation.messages_mut().extend(cut);
                return if terminal::input_is_typed() { Ok(()) } else { Err("the context is full; raise -c".into()) };
            }
            if events.tool_calls().is_empty() || !self.ask_for_results(events.tool_calls())? {
                return Ok(());
            }
        }
    }

    /// Whether all were given.
    fn ask_for_results(&mut self, calls: &[ToolCall]) -> Result<bool> {
        for call in calls {
            match self.input.text(&format!("result of {}> ", terminal::printable(&call.name)))? {
                Typed::Text(result) => self.conversation.push(Message::tool(call, result)),
                Typed::Dropped | Typed::End => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Asks what to forget, if there is anything before the last message and anyone to ask. Whether room was made.
    fn make_room(&mut self, trouble: &str) -> Result<bool> {
        let (turns, context) = (self.turns(), self.conversation.model().context());
        if turns.len() < 2 || !terminal::input_is_typed() {
            return Ok(false);
        }
        terminal::note(format_args!(
            "The context is full: {trouble}.\n  d  Drop the oldest turns, and answer\n  \
             n  Start a new conversation with the last message\n  k  Keep the conversation as it is"
        ));
        let most_tokens = loop {
            let Typed::Text(choice) = self.input.line("Choose d, n or k [d]: ")? else { return Ok(false) };
            match choice.trim().to_lowercase().as_str() {
                // Every drop costs a new reading of the whole prompt, so it should last a while.
                "d" | "" => break context / 2,
                "n" => break 0,
                "k" => return Ok(false),
                _ => {}
            }
        };
        let messages = self.conversation.messages();
        let from = |turn: usize| [&messages[..turns[0]], &messages[turn..]].concat();
        let is_too_long =
            |&turn: &usize| self.prompt(&from(turn)).is_ok_and(|prompt| prompt.tokens().len() > most_tokens);
        let dropped = 1 + turns[1..turns.len() - 1].partition_point(is_too_long);
        *self.conversation.messages_mut() = from(turns[dropped]);
        terminal::dimmed(format_args!("Dropped {dropped} of {} earlier turns.\n", turns.len() - 1));
        Ok(true)
    }

    fn clear(&mut self) -> Result {
        self.conversation.messages_mut().retain(|message| ["system", "developer"].contains(&message.role.as_str()));
        terminal::dimmed("This is a new conversation.\n");
        Ok(())
    }

    fn undo(&mut self) -> Result {
        self.take_last_turn()?;
        terminal::dimmed("The last turn is forgotten.\n");
        Ok(())
    }

    fn retry(&mut self) -> Result {
        let turn = self.take_last_turn()?;
        self.conversation.messages_mut().extend(turn.into_iter().take(1));
        self.answer()
    }

    fn save(&self, path: &str) -> Result {
        if path.is_empty() {
            return Err("name the file: /save FILE".into());
        }
        let text = serde_json::to_string_pretty(&self.conversation.messages())? + "\n";
        fs::write(path, text).map_err(|error| format!("{path}: {error}"))?;
        terminal::dimmed(format_args!("Saved. `--messages {path}` goes on from here.\n"));
        Ok(())
    }

    /// The user's last message, and all that came after it.
    fn take_last_turn(&mut self) -> Result<Vec<Message>> {
        let last = self.turns().pop().ok_or("nothing has been said yet")?;
        Ok(self.conversation.messages_mut().split_off(last))
    }

    /// Where each of the user's messages is.
    fn turns(&mut self) -> Vec<usize> {
        let messages = self.conversation.messages_mut().iter().enumerate();
        messages.filter(|(_, message)| message.role == "user").map(|(index, _)| index).collect()
    }

    fn prompt(&self, messages: &[Message]) -> castiron::Result<Prompt> {
        let model = self.conversation.model();
        let template = self.template.as_ref().map_or_else(|| model.chat_template(), Ok)?;
        Prompt::chat(model.tokenizer(), template, messages, &self.conversation.options)
    }
}

/// Someone who types can try something else. A script cannot, and nor can a job that has lost a rank.
fn survive(error: Box<dyn std::error::Error>) -> Result {
    let is_lost = matches!(error.downcast_ref(), Some(Error::Backend(graph::Error::Ranks(_))));
    if is_lost || !terminal::input_is_typed() {
        return Err(error);
    }
    terminal::fail(error);
    Ok(())
}
