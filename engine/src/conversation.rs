//! A chat that remembers its turns.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{ChatOptions, Message, Model, Prompt, Reply, Result, Settings};

/// A chat with a model. It borrows nothing, so it can be stored and sent between threads.
///
/// It holds only messages. Their keys and values stay in the model's prefix cache for as long as there is room, so a turn
/// reads only what is new, and an idle conversation keeps no one waiting.
///
/// ```no_run
/// # use castiron::{Message, Settings};
/// # let model = castiron::Model::load("model.gguf", &Default::default())?;
/// let mut chat = model.conversation();
/// chat.push(Message::system("Answer in one line."));
/// println!("{}", chat.say("What is cast iron?", &Settings::default())?.text()?);
/// println!("{}", chat.say("Does it rust?", &Settings::default())?.text()?);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Debug)]
pub struct Conversation {
    model: Model,
    messages: Vec<Message>,
    /// The turn after them, as far as its reply has been read.
    latest: Option<Transcript>,
    /// Tools, and whether to think.
    pub options: ChatOptions,
}

/// The message that a reply writes as it is read.
#[derive(Clone, Debug)]
pub(crate) struct Transcript(Arc<Mutex<Message>>);

impl Transcript {
    pub fn with<T>(&self, action: impl FnOnce(&mut Message) -> T) -> T {
        action(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Conversation {
    pub(crate) fn new(model: Model) -> Self {
        Self { model, messages: Vec::new(), latest: None, options: ChatOptions::default() }
    }

    /// Adds a user's turn and streams the reply. After an error the conversation is as it was.
    pub fn say(&mut self, text: impl Into<String>, settings: &Settings) -> Result<Reply> {
        self.push(Message::user(text));
        self.reply(settings).inspect_err(|_| drop(self.messages.pop()))
    }

    /// Adds a turn, such as a system prompt or a tool's result, and asks for no reply.
    pub fn push(&mut self, message: Message) {
        self.messages_mut().push(message);
    }

    /// Streams the assistant's next turn. What has been read of it when the conversation next changes becomes that turn.
    pub fn reply(&mut self, settings: &Settings) -> Result<Reply> {
        self.reply_to(self.prompt()?, settings)
    }

    /// What the model is given for the next turn.
    pub fn prompt(&self) -> Result<Prompt> {
        Prompt::chat(self.model.tokenizer(), self.model.chat_template()?, &self.messages(), &self.options)
    }

    /// As [`reply`](Self::reply), from a [`prompt`](Self::prompt) that was constrained, or made with another template.
    pub fn reply_to(&mut self, prompt: Prompt, settings: &Settings) -> Result<Reply> {
        let transcript = Transcript(Arc::new(Mutex::new(Message::assistant(""))));
        let reply = self.model.reply(prompt, settings)?.written_to(transcript.clone());
        self.messages_mut();
        self.latest = Some(transcript);
        Ok(reply)
    }

    /// Every turn so far.
    pub fn messages(&self) -> Vec<Message> {
        let latest = self.latest.as_ref().map(|latest| latest.with(|message| message.clone()));
        self.messages.iter().cloned().chain(latest).collect()
    }

    /// The turns, to edit or to drop the oldest when the context fills.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        self.messages.extend(self.latest.take().map(|latest| latest.with(|message| message.clone())));
        &mut self.messages
    }

    /// The model that replies.
    pub fn model(&self) -> &Model {
        &self.model
    }
}
