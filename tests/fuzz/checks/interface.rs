//! The kernel's answer to a change of an interface.

use crate::fuzz::Check;

impl Check {
    pub fn interface(input: &[u8]) {
        let succeeded = input.get(16..20) == Some(&[0; 4]);
        assert_eq!(super::outcome(input).is_ok(), succeeded);
    }
}
