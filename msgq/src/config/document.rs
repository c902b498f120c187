//! The text of `messenger.yaml`, and errors that point into it.
//!
//! No error quotes a line of it: the neighbouring line is often a DSN with its password.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_yaml::Value;

use crate::message::{Error, Result, text};

pub(crate) struct Document {
    name: String,
    text: String,
}

/// The keys that lead to a value, as they are written in the file.
#[derive(Clone, Default)]
pub(crate) struct Place(Vec<String>);

/// A value, and where it stands.
#[derive(Clone)]
pub(crate) struct At<T> {
    pub value: T,
    pub place: Place,
}

/// A mistake in the file.
#[derive(Clone)]
pub(crate) struct Fault {
    place: Place,
    reason: String,
}

impl Place {
    pub fn join(&self, key: &str) -> Self {
        Self([&self.0[..], &[key.to_owned()]].concat())
    }

    pub fn fault(&self, reason: impl fmt::Display) -> Fault {
        Fault { place: self.clone(), reason: reason.to_string() }
    }
}

impl Document {
    pub(super) fn new(name: String, text: String) -> Self {
        Self { name, text }
    }

    pub(super) fn parse(&self) -> Result<Value> {
        // The parser refuses deep nesting too, but only after time that grows with its square.
        let step = |depth: u32, byte| {
            Some(depth.saturating_add_signed(i32::from(b"[{".contains(&byte)) - i32::from(b"]}".contains(&byte))))
        };
        if self.text.bytes().try_fold(0, |depth, byte| step(depth, byte).filter(|depth| *depth < 1000)).is_none() {
            return Err(Error::Config(format!("{}: brackets nest deeper than the limit of 128", self.name)));
        }
        let mut root: Value = serde_yaml::from_str(&self.text).map_err(|error| self.syntax_error(&error))?;
        root.apply_merge().map_err(|error| self.syntax_error(&error))?;
        Ok(root)
    }

    fn syntax_error(&self, error: &serde_yaml::Error) -> Error {
        let Some(location) = error.location() else { return Error::Config(format!("{}: {error}", self.name)) };
        let line = self.text.lines().nth(location.line().saturating_sub(1)).unwrap_or_default();
        let hint = match () {
            () if line.trim_start_matches(' ').starts_with('\t') => "; indent with spaces, not tabs",
            () if line.contains(['%', '@', '*']) => "; quote any key or value that starts with `%`, `@` or `*`",
            () => "",
        };
        // A fault in a tagged scalar quotes its value.
        let cause = error.to_string();
        let cause = if cause.contains("invalid value") { "a value does not fit its tag" } else { &cause };
        self.error(format!(":{}: {}{hint}", location.line(), text::printable(cause)))
    }

    /// Text copied from a web page has no-break spaces, which cause any kind of error and cannot be seen.
    fn error(&self, after_name: String) -> Error {
        let has_one = |line: &str| line.split(['#', '\'', '"']).next().is_some_and(|bare| bare.contains('\u{a0}'));
        let hint = |index| format!("; line {} has a no-break space, which YAML does not take for a space", index + 1);
        let hint = self.text.lines().position(has_one).map(hint).unwrap_or_default();
        Error::Config(format!("{}{after_name}{hint}", self.name))
    }

    pub fn locate(&self, Fault { place: Place(keys), reason }: Fault) -> Error {
        // A key that came from an anchor or a parameter is reported at its nearest parent.
        let line = (1..=keys.len()).rev().find_map(|depth| self.line_of(&keys[..depth]));
        let line = line.map(|line| format!(":{line}")).unwrap_or_default();
        let path: Vec<_> = keys.iter().map(|key| text::name_only(key)).collect();
        let path = if path.is_empty() { String::new() } else { format!(" {}:", path.join(".")) };
        self.error(format!("{line}:{path} {reason}"))
    }

    /// Values carry no position, but an error raised on reaching the key does.
    fn line_of(&self, keys: &[String]) -> Option<usize> {
        let error = Seek(keys).deserialize(serde_yaml::Deserializer::from_str(&self.text)).err()?;
        error.location().filter(|_| error.to_string().contains(FOUND)).map(|location| location.line())
    }
}

const FOUND: &str = "the key that msgq looked for";

/// Walks down to the last of its keys, and fails there.
#[derive(Clone, Copy)]
struct Seek<'a>(&'a [String]);

/// Tells whether a key is the next on the way.
struct Key<'a>(Seek<'a>);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { FOUND } else { "a map or list" })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(is_next) = map.next_key_seed(Key(self))? {
            if is_next { map.next_value_seed(Seek(&self.0[1..]))? } else { _ = map.next_value::<IgnoredAny>()? }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Some((Ok(position), rest)) = self.0.split_first().map(|(key, rest)| (key.parse::<usize>(), rest)) else {
            return Ok(());
        };
        for _ in 0..position {
            list.next_element::<IgnoredAny>()?;
        }
        list.next_element_seed(Seek(rest)).map(drop)
    }
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: serde::de::Error>(self, key: &str) -> Result<bool, E> {
        match self.0.0 {
            [last] if last == key => Err(E::custom(FOUND)),
            keys => Ok(keys.first().is_some_and(|next| next == key)),
        }
    }
}
