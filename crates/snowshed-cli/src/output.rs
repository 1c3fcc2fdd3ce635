//! Results go to standard output, as text or JSON. Progress goes to standard error, if that is a terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use snowshed::BoxError;

#[derive(clap::Args)]
pub struct Output {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Output {
    pub fn print(&self, result: &(impl Display + Serialize)) -> Result<(), BoxError> {
        print(&match self.json {
            true => serde_json::to_string_pretty(result)? + "\n",
            false => result.to_string(),
        })
    }
}

/// A reader that has seen enough, as `head` has, is no error.
pub fn print(text: &str) -> Result<(), BoxError> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// A bar up to `length`, or a spinner if that isn't known. It clears itself when dropped.
pub fn progress(length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "{bar:30} {percent}%, {eta} left  {wide_msg}"),
        None => (ProgressBar::new_spinner(), "{spinner} {elapsed}  {wide_msg}"),
    };
    bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
    bar.enable_steady_tick(Duration::from_millis(100));
    bar.with_finish(ProgressFinish::AndClear)
}

/// Text from elsewhere, made unable to start a new line or steer a terminal.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// `1 key`, `2 keys`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
