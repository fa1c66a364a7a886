//! What a case is, and how cases are chosen.

use std::{fmt, sync::LazyLock};

use super::{
    cases,
    role::Role,
    spec::{Level, Spec},
};

/// One rule, tested with the target in one role.
#[derive(Clone, Copy)]
pub struct Case {
    role: Role,
    pub(super) spec: &'static Spec,
}

impl Case {
    /// Every case: first for a responder, then for an initiator.
    pub fn all() -> impl Iterator<Item = Self> {
        static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(cases::all);
        [Role::Responder, Role::Initiator]
            .into_iter()
            .flat_map(|role| SPECS.iter().map(move |spec| Self { role, spec }))
            .filter(|case| case.spec.only.is_none_or(|role| role == case.role))
    }

    /// The stable name, such as `responder/crc/generated`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.role, self.spec.name)
    }

    /// The name without the role, such as `crc/generated`.
    pub fn topic(&self) -> &'static str {
        self.spec.name
    }

    /// The role of the target.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Where the rule stands, such as `RFC 5044 section 4.4`.
    pub fn section(&self) -> String {
        format!("RFC {} section {}", self.spec.rfc, self.spec.section)
    }

    /// How firmly the RFC asks.
    pub fn level(&self) -> Level {
        self.spec.level
    }

    /// The rule, in a sentence.
    pub fn rule(&self) -> &'static str {
        self.spec.rule
    }

    /// Whether it can upset a kernel driver, as malformed lengths do.
    pub fn is_disruptive(&self) -> bool {
        self.spec.disruptive
    }

    /// Whether `pattern` is part of the name, or is the section or one that contains it.
    ///
    /// A section is written `5044`, `5044/7.1` or `RFC 5044 section 7.1`.
    pub fn matches(&self, pattern: &str) -> bool {
        let numbers = |text: &str| -> Option<Vec<u16>> {
            let text = text.to_lowercase().replace("rfc", " ");
            let text = text.replace("section", " ");
            let parts = text.split([' ', '/', ':', '.', '§']);
            let parts = parts.filter(|part| !part.is_empty());
            parts.map(|part| part.parse().ok()).collect()
        };
        match (numbers(pattern), numbers(&self.section())) {
            (Some(wanted), Some(own)) => own.starts_with(&wanted),
            _ => self.name().contains(pattern),
        }
    }

    /// The case that must pass for this one to mean anything.
    pub(super) fn prerequisite(&self) -> Option<Self> {
        Some(Self::named(self.role, self.spec.after?))
    }

    pub(super) fn named(role: Role, topic: &str) -> Self {
        let found = Self::all().find(|case| (case.role, case.topic()) == (role, topic));
        found.expect("a prerequisite is a case of the same role")
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
