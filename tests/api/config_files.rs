//! A box that has worked starts in spite of a bad config file, and says what is wrong.
