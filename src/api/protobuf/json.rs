//! Writes one message as JSON, by its schema.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::value::RawValue;

use super::TranscodeError;
use super::message::{Message, parts};
use super::schema::{KINDS, Kind, Omitted, Schema, Type};
use super::text::{write_compact, write_string};
use super::wire::{self, MAGIC, Value};
use crate::api::MAX_OBJECT_BYTES;

/// The start of the year 10000, in seconds.
const END_OF_TIME: i64 = 253_402_300_800;

/// Writes an object that stands alone, in its envelope.
pub fn write_object(out: &mut Vec<u8>, object: &[u8]) -> Result<(), TranscodeError> {
    write_object_among(&KINDS, out, object)
}

pub fn write_object_among(
    kinds: &[Kind],
    out: &mut Vec<u8>,
    object: &[u8],
) -> Result<(), TranscodeError> {
    let odd = TranscodeError::Unexpected("envelope");
    let envelope = object.strip_prefix(MAGIC).ok_or(odd)?;
    let [type_meta, raw, b"", b""] = parts("envelope", envelope)? else {
        return Err(odd);
    };
    let (kind, schema) = open_among(kinds, out, type_meta, "")?;
    write_members(out, kind, schema, raw)
}

/// Writes an object's opening, as far as its kind and version. Returns the known kind that is that
/// kind without `suffix`.
pub fn open_object(
    out: &mut Vec<u8>,
    type_meta: &[u8],
    suffix: &str,
) -> Result<(&'static str, Schema), TranscodeError> {
    open_among(&KINDS, out, type_meta, suffix)
}

fn open_among(
    kinds: &[Kind],
    out: &mut Vec<u8>,
    type_meta: &[u8],
    suffix: &str,
) -> Result<(&'static str, Schema), TranscodeError> {
    let [api_version, kind] = parts("kind", type_meta)?;
    let wanted = (api_version, kind.strip_suffix(suffix.as_bytes()));
    let &(api_version, kind, schema) = kinds
        .iter()
        .find(|(api_version, kind, _)| (api_version.as_bytes(), Some(kind.as_bytes())) == wanted)
        .ok_or(TranscodeError::Unexpected("kind"))?;
    let _ = write!(
        out,
        r#"{{"kind":"{kind}{suffix}","apiVersion":"{api_version}","#
    );
    Ok((kind, schema))
}

pub fn write_struct(
    out: &mut Vec<u8>,
    name: &'static str,
    schema: Schema,
    message: &[u8],
) -> Result<(), TranscodeError> {
    out.push(b'{');
    write_members(out, name, schema, message)
}

/// Writes the rest of a JSON object that has been opened.
fn write_members(
    out: &mut Vec<u8>,
    name: &'static str,
    schema: Schema,
    message: &[u8],
) -> Result<(), TranscodeError> {
    let mut message = Message::read(name, message)?;
    for field in schema {
        let (name, run) = (field.name, message.repeated(field.number));
        if (run.is_empty() && field.omitted != Omitted::Never)
            || matches!(field.holds, Type::Unread)
        {
            continue;
        }
        let single = match field.holds {
            Type::List(_) | Type::Map(_) => None,
            _ => message.optional(field.number)?,
        };
        if let Some(Value::Varint(0) | Value::Delimited([])) = single
            && field.omitted == Omitted::IfEmpty
        {
            continue;
        }
        out.push(b'"');
        out.extend_from_slice(name.as_bytes());
        out.extend_from_slice(b"\":");
        match (&field.holds, single) {
            (holds, Some(value)) => write_value(out, name, holds, value)?,
            (Type::List(holds), None) => write_list(out, name, holds, run)?,
            (Type::Map(holds), None) => write_map(out, name, holds, run)?,
            (_, None) => return Err(TranscodeError::Unexpected(name)),
        }
        out.push(b',');
    }
    close(out, b'}');
    message.finish()
}

fn write_list(
    out: &mut Vec<u8>,
    name: &'static str,
    holds: &Type,
    mut run: &[u8],
) -> Result<(), TranscodeError> {
    if run.is_empty() {
        out.extend_from_slice(b"null");
        return Ok(());
    }
    out.push(b'[');
    while let Some((_, value)) = wire::field(&mut run) {
        write_value(out, name, holds, value)?;
        out.push(b',');
        if out.len() > MAX_OBJECT_BYTES {
            return Err(TranscodeError::Unexpected("size"));
        }
    }
    close(out, b']');
    Ok(())
}

/// Both encodings sort the keys.
fn write_map(
    out: &mut Vec<u8>,
    name: &'static str,
    holds: &Type,
    mut run: &[u8],
) -> Result<(), TranscodeError> {
    let mut last = None;
    out.push(b'{');
    while let Some((_, entry)) = wire::field(&mut run) {
        let Value::Delimited(entry) = entry else {
            return Err(TranscodeError::Unexpected(name));
        };
        let [key, value] = parts(name, entry)?;
        if last.replace(key) >= Some(key) {
            return Err(TranscodeError::Unexpected(name));
        }
        write_string(out, key);
        out.push(b':');
        write_value(out, name, holds, Value::Delimited(value))?;
        out.push(b',');
    }
    close(out, b'}');
    Ok(())
}

fn write_value(
    out: &mut Vec<u8>,
    name: &'static str,
    holds: &Type,
    value: Value,
) -> Result<(), TranscodeError> {
    let odd = TranscodeError::Unexpected(name);
    match (holds, value) {
        (Type::Text, Value::Delimited(text)) => write_string(out, text),
        (Type::Struct(schema), Value::Delimited(bytes)) => write_struct(out, name, schema, bytes)?,
        (Type::Integer, Value::Varint(integer)) => write_integer(out, integer.cast_signed()),
        (Type::Boolean, Value::Varint(0)) => out.extend_from_slice(b"false"),
        (Type::Boolean, Value::Varint(1)) => out.extend_from_slice(b"true"),
        (Type::Time | Type::MicroTime | Type::Json, Value::Delimited([])) => {
            out.extend_from_slice(b"null")
        }
        (Type::Time | Type::MicroTime, Value::Delimited(bytes)) => {
            let mut time = Message::read(name, bytes)?;
            let (seconds @ 0..END_OF_TIME, nanos @ 0..1_000_000_000) =
                (time.integer(1)?, time.integer(2)?)
            else {
                return Err(odd);
            };
            time.finish()?;
            let time = UNIX_EPOCH + Duration::new(seconds.cast_unsigned(), nanos as u32);
            let text = match holds {
                Type::MicroTime => humantime::format_rfc3339_micros(time),
                _ if nanos == 0 => humantime::format_rfc3339_seconds(time),
                _ => return Err(odd),
            };
            let _ = write!(out, "\"{text}\"");
        }
        (Type::Bytes, Value::Delimited(bytes)) => {
            write_string(out, BASE64_STANDARD.encode(bytes).as_bytes())
        }
        (Type::IntOrString, Value::Delimited(bytes)) => {
            let mut either = Message::read(name, bytes)?;
            match (either.integer(1)?, either.integer(2)?, either.bytes(3)?) {
                (0, integer, _) => write_integer(out, integer),
                (1, _, text) => write_string(out, text),
                _ => return Err(odd),
            }
            either.finish()?;
        }
        (Type::Quantity, Value::Delimited(bytes)) => {
            let [text] = parts(name, bytes)?;
            write_string(out, text);
        }
        (Type::Json, Value::Delimited(bytes)) => {
            let [raw] = parts(name, bytes)?;
            let json: &RawValue = serde_json::from_slice(raw).map_err(|_| odd)?;
            write_compact(out, json.get());
        }
        _ => return Err(odd),
    }
    Ok(())
}

fn write_integer(out: &mut Vec<u8>, integer: i64) {
    let _ = write!(out, "{integer}");
}

/// Each member or element is written with a comma, which the last one does not keep.
fn close(out: &mut Vec<u8>, bracket: u8) {
    match out.last_mut() {
        Some(last @ b',') => *last = bracket,
        _ => out.push(bracket),
    }
}
