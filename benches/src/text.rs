//! Times real requests through the text API, each streaming to a thread of its own.

use std::{
    fmt,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use castiron::{Message, Model, Options, Reply, Settings, graph::EXACT_ROWS};
use serde::Serialize;

use crate::{Error, Meter, Result, Row};

const SUBJECTS: [&str; 8] = [
    "how a suspension bridge carries its load",
    "the life of a honeybee colony through one year",
    "why bread rises and then goes stale",
    "how sailors found their way before satellites",
    "what a compiler does with a line of code",
    "how a river shapes its valley",
    "the history of the bicycle",
    "why the seasons differ between the hemispheres",
];

const PASSAGE: &str = "The foundry opens at six, when the night watchman hands over the keys and the first shift lights the \
    furnace. While the iron melts, the moulders pack damp sand around wooden patterns, lift the patterns out, and cut narrow \
    channels for the metal to run through. Pouring begins at nine and takes less than an hour. The castings stay in the sand \
    until the afternoon, since iron that cools too quickly turns brittle and may crack. An apprentice then knocks them out, \
    brushes them clean, and grinds away the rough seams. Each pan is rubbed with oil and baked twice, which gives it a dark \
    and glossy skin. The foreman checks every piece by tapping it with a small hammer, for a sound pan rings and a flawed one \
    does not. Those that fail go back into the furnace the next morning, and the rest are wrapped in paper and loaded onto \
    the evening train.";

/// Room for a prompt's template, beyond its own text.
const TEMPLATE_TOKENS: usize = 512;

/// Each is a thread, and they would wait forever for one that the system refuses.
const MOST_READERS: usize = 4096;

/// What the readers ask for.
#[derive(Clone, Debug)]
pub enum Task {
    /// An essay, which repeats little.
    Write,
    /// A small change to a passage, so that the reply mostly repeats the prompt.
    Edit,
    /// This message.
    Given(String),
}

impl Task {
    fn message(&self, reader: usize) -> String {
        match self {
            Self::Write => format!("Write a long and detailed essay on {}.", SUBJECTS[reader % SUBJECTS.len()]),
            Self::Edit => format!("{PASSAGE}\n\nRepeat the text above word for word, but change \"six\" to \"seven\"."),
            Self::Given(text) => text.clone(),
        }
    }
}

/// Each number of readers is timed with each setting of speculation.
#[derive(Clone, Debug)]
pub struct Suite {
    /// Threads that ask at the same moment.
    pub readers: Vec<usize>,
    /// What they ask.
    pub task: Task,
    /// How they generate, with a limit on the tokens. The seed is each reader's number, and no prefix is reused.
    pub settings: Settings,
    /// Whether they speculate.
    pub speculate: Vec<bool>,
}

impl Suite {
    /// `options` with room for every test.
    pub fn options(&self, options: Options) -> Options {
        // No text has more tokens than bytes.
        let longest =
            (self.task.message(0).len() + TEMPLATE_TOKENS).saturating_add(self.settings.max_tokens.unwrap_or(0));
        let max_sequences = self.readers.iter().copied().max().unwrap_or(0).max(1);
        Options { context: options.context.or(Some(longest)), max_sequences, ..options }
    }
}

/// The speed of one test.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// Threads that read at once.
    pub readers: usize,
    /// Whether they speculated.
    pub speculate: bool,
    /// Tokens that they read in all.
    pub tokens: usize,
    /// How many of those had been guessed.
    pub guessed: usize,
    /// The mean wait for a first piece of text.
    pub first_text_ms: f64,
    /// The mean from the requests to the last token, so with the time for their prompts.
    pub tokens_per_second: f64,
    /// Its standard deviation.
    pub deviation: f64,
    /// The mean while all of them were generating, if there was such a time.
    pub generating_tokens_per_second: Option<f64>,
}

impl Row for Measurement {
    const HEADING: &str = "readers  speculate  tokens  guessed  first ms      tokens/s               generating";
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (readers, speculate) = (self.readers, if self.speculate { "on" } else { "off" });
        write!(f, "{readers:>7}{speculate:>11}{:>8}{:>9}{:>10.1}  ", self.tokens, self.guessed, self.first_text_ms)?;
        write!(f, "{:>12.1} ± {:<8.1}", self.tokens_per_second, self.deviation)?;
        self.generating_tokens_per_second.map_or(Ok(()), |speed| write!(f, "{speed:>14.1}"))
    }
}

/// One reader's reply, and when it had read how many tokens.
struct Reading {
    reply: Reply,
    progress: Vec<(Duration, usize)>,
}

/// Runs the suite on a model loaded with [`Suite::options`]. Where bits are promised, every run must give the same tokens.
pub fn run(model: &Model, suite: &Suite, meter: &Meter, report: &mut dyn FnMut(Measurement)) -> Result<()> {
    if suite.readers.iter().any(|&readers| readers > MOST_READERS) {
        return Err(Error::Request(format!("use at most {MOST_READERS} readers")));
    }
    for &readers in suite.readers.iter().filter(|&&readers| readers > 0) {
        let warm_up = read_together(model, suite, readers, false)?;
        for &speculate in &suite.speculate {
            let mut runs = Vec::new();
            let speed = meter.sample(|| {
                let run = read_together(model, suite, readers, speculate)?;
                if readers <= EXACT_ROWS
                    && run.iter().zip(&warm_up).any(|(a, b)| a.reply.choices() != b.reply.choices())
                {
                    return Err(Error::Changed);
                }
                let (tokens, end) = (total(&run, |reply| reply.choices().len()), run.iter().map(Reading::end).max());
                runs.push(run);
                Ok(tokens as f64 / end.unwrap_or_default().as_secs_f64())
            })?;
            let waits = runs.iter().flatten().map(|reading| reading.start().as_secs_f64() * 1e3);
            let generating = runs.iter().map(|run| Some(speed_together(run)? / runs.len() as f64)).sum();
            report(Measurement {
                readers,
                speculate,
                tokens: total(&runs[0], |reply| reply.choices().len()),
                guessed: total(&runs[0], Reply::guessed_tokens),
                first_text_ms: waits.sum::<f64>() / (runs.len() * readers) as f64,
                tokens_per_second: speed.mean,
                deviation: speed.deviation,
                generating_tokens_per_second: generating,
            });
        }
    }
    Ok(())
}

fn read_together(model: &Model, suite: &Suite, readers: usize, speculate: bool) -> Result<Vec<Reading>> {
    let (gate, origin) = (Barrier::new(readers), std::sync::OnceLock::new());
    let read = |reader: usize| {
        let settings = Settings { seed: Some(reader as u64), reuse_prefix: false, speculate, ..suite.settings.clone() };
        let text = suite.task.message(reader);
        gate.wait();
        let start = *origin.get_or_init(Instant::now);
        let mut reply = match model.chat(&[Message::user(&text)], &settings) {
            Err(castiron::Error::NoChatTemplate) => model.complete(&text, &settings),
            reply => reply,
        }?;
        let mut progress = Vec::new();
        loop {
            let piece = reply.next().transpose()?;
            progress.push((start.elapsed(), reply.choices().len()));
            if piece.is_none() {
                return Ok(Reading { reply, progress });
            }
        }
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..readers).map(|reader| scope.spawn(move || read(reader))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or(Err(castiron::Error::Stopped.into()))).collect()
    })
}

impl Reading {
    fn start(&self) -> Duration {
        self.progress[0].0
    }

    fn end(&self) -> Duration {
        self.progress[self.progress.len() - 1].0
    }

    fn read_by(&self, time: Duration) -> usize {
        self.progress.iter().rfind(|(at, _)| *at <= time).map_or(0, |&(_, tokens)| tokens)
    }
}

fn total(run: &[Reading], count: impl Fn(&Reply) -> usize) -> usize {
    run.iter().map(|reading| count(&reading.reply)).sum()
}

/// Tokens a second from when the last reader began to when the first one ended.
fn speed_together(run: &[Reading]) -> Option<f64> {
    let (start, end) = (run.iter().map(Reading::start).max()?, run.iter().map(Reading::end).min()?);
    let tokens = || run.iter().map(|reading| reading.read_by(end) - reading.read_by(start)).sum::<usize>();
    (start < end).then(|| tokens() as f64 / (end - start).as_secs_f64())
}
