//! The application's own database transactions, with the client library's types erased.

use std::any::{Any, TypeId};
use std::sync::Arc;

use async_trait::async_trait;

use super::{BackendResult, Transport};

/// A database connection of any driver.
pub type AnyConnection = dyn Any + Send;

/// An open transaction that a dispatch can join: sqlx's `Transaction`, on any of its three drivers.
#[diagnostic::on_unimplemented(
    message = "a dispatch cannot join `{Self}`",
    note = "pass `&mut` a sqlx `Transaction`, and turn on msgq's feature for its database"
)]
pub trait OpenTransaction: Send {
    #[doc(hidden)]
    fn connection(&mut self) -> &mut AnyConnection;
}

/// A database that msgq can open transactions on: sqlx's `Sqlite`, `Postgres` or `MySql`.
pub trait Driver: 'static {
    /// Its connection.
    type Connection: Any + Send;
}

/// Opens the transactions of the `doctrine_transaction` middleware.
#[async_trait]
pub(crate) trait TransactionSource: Send + Sync {
    /// The type of its connections.
    fn connection_type(&self) -> TypeId;

    /// Whether a transport is known to be in its database.
    fn reaches(&self, transport: &dyn Transport) -> bool;

    /// Whether a transport cannot be written to while one of its transactions is open.
    fn locks_out(&self, transport: &dyn Transport) -> bool;

    /// A queue whose schema has the table of handled messages.
    fn home(&self) -> Arc<dyn Transport>;

    async fn begin(&self) -> BackendResult<Box<dyn Running>>;
}

/// A transaction that msgq ends. Dropping it rolls it back.
#[async_trait]
pub(crate) trait Running: OpenTransaction {
    /// Records `key` in this transaction, and tells whether no committed one had it.
    ///
    /// It waits for another open transaction that has the key.
    async fn record(&mut self, key: &str, value: String) -> BackendResult<bool>;

    /// The value that was recorded with `key`.
    async fn recall(&mut self, key: &str) -> BackendResult<Option<String>>;

    /// Whether it has outlived any error that a handler swallowed.
    ///
    /// `COMMIT` would not tell. It succeeds on PostgreSQL after any error, and on MySQL after a deadlock, with all undone.
    async fn is_intact(&mut self) -> BackendResult<bool>;

    async fn commit(self: Box<Self>) -> BackendResult<()>;
}
