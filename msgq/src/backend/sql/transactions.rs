//! The transactions of `doctrine_transaction`, from the application's pool or from one of our own.

use std::any::TypeId;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::OwnedSemaphorePermit;

use super::queue::{QueueOptions, SqlQueue};
use super::session::{Fault, Session, SqlResult, Statement};
use super::{Dialect, Table, change, store};
use crate::store::Change;
use crate::transport::{
    AnyConnection, BackendError, BackendResult, Driver, OpenTransaction, Running, TransactionSource, Transport,
};

/// A sqlx pool, on a database whose feature is on.
pub trait Pool {
    #[doc(hidden)]
    fn erase(self) -> ErasedPool;
}

#[doc(hidden)]
pub struct ErasedPool(pub(super) Arc<dyn AnyPool>);

/// What each sqlx driver adds to its [`Dialect`].
pub(super) trait SqlDriver: sqlx::Database<Connection: Session> {
    /// Begins a transaction that will write.
    const BEGIN: &'static str = "BEGIN";

    fn dialect(options: &<Self::Connection as sqlx::Connection>::Options) -> Box<dyn Dialect>;

    fn fault(error: sqlx::Error) -> Fault;
}

#[async_trait]
pub(super) trait AnyPool: Send + Sync {
    fn dialect(&self) -> Box<dyn Dialect>;

    fn connection_type(&self) -> TypeId;

    async fn begin(&self) -> SqlResult<Box<dyn AnyTransaction>>;
}

#[async_trait]
pub(super) trait AnyTransaction: OpenTransaction {
    fn session(&mut self) -> &mut dyn Session;

    async fn commit(self: Box<Self>) -> SqlResult<()>;
}

#[async_trait]
impl<DB: SqlDriver> AnyPool for sqlx::Pool<DB> {
    fn dialect(&self) -> Box<dyn Dialect> {
        DB::dialect(&self.connect_options())
    }

    fn connection_type(&self) -> TypeId {
        TypeId::of::<DB::Connection>()
    }

    /// In a task of its own: on MySQL a cancelled `begin` returns its connection to the pool inside the transaction.
    async fn begin(&self) -> SqlResult<Box<dyn AnyTransaction>> {
        let pool = self.clone();
        let begun = tokio::spawn(async move { pool.begin_with(DB::BEGIN).await });
        Ok(Box::new(begun.await.map_err(BackendError::unavailable)?.map_err(DB::fault)?))
    }
}

#[async_trait]
impl<DB: SqlDriver> AnyTransaction for sqlx::Transaction<'static, DB> {
    fn session(&mut self) -> &mut dyn Session {
        &mut **self
    }

    async fn commit(self: Box<Self>) -> SqlResult<()> {
        sqlx::Transaction::commit(*self).await.map_err(DB::fault)
    }
}

impl<DB: sqlx::Database> OpenTransaction for sqlx::Transaction<'_, DB> {
    fn connection(&mut self) -> &mut AnyConnection {
        &mut **self
    }
}

impl<DB: sqlx::Database> Driver for DB {
    type Connection = DB::Connection;
}

pub(super) struct Transactions {
    table: Arc<Table>,
    /// A pool of our own is made on first use, because making one needs a runtime.
    pool: OnceLock<Arc<dyn AnyPool>>,
    pub memory: Duration,
}

impl Transactions {
    pub fn new(table: Arc<Table>, given: Option<Arc<dyn AnyPool>>, memory: Duration) -> Self {
        Self { table, pool: given.map_or_else(OnceLock::new, OnceLock::from), memory }
    }

    fn pool(&self) -> &dyn AnyPool {
        &**self.pool.get_or_init(|| self.table.dialect().pool())
    }
}

#[async_trait]
impl TransactionSource for Transactions {
    fn connection_type(&self) -> TypeId {
        self.pool().connection_type()
    }

    fn reaches(&self, transport: &dyn Transport) -> bool {
        SqlQueue::of(transport).is_some_and(|queue| Arc::ptr_eq(&queue.table.database, &self.table.database))
    }

    fn locks_out(&self, transport: &dyn Transport) -> bool {
        self.table.dialect().traits().has_one_writer && self.reaches(transport)
    }

    fn home(&self) -> Arc<dyn Transport> {
        Arc::new(SqlQueue::new(&self.table, "default", QueueOptions::default()))
    }

    async fn begin(&self) -> BackendResult<Box<dyn Running>> {
        let table = Arc::clone(&self.table);
        table.ensure_from_outside().await?;
        store::sweep_now_and_then(&table);
        let turn = table.database.writers_turn().await;
        let transaction = self.pool().begin().await.map_err(|fault| table.error(fault))?;
        Ok(Box::new(Open { transaction, table, memory: self.memory, witness: None, _turn: turn }))
    }
}

struct Open {
    transaction: Box<dyn AnyTransaction>,
    table: Arc<Table>,
    memory: Duration,
    /// The first key that it recorded, which a rollback would take along.
    witness: Option<String>,
    _turn: Option<[OwnedSemaphorePermit; 2]>,
}

impl OpenTransaction for Open {
    fn connection(&mut self) -> &mut AnyConnection {
        self.transaction.connection()
    }
}

#[async_trait]
impl Running for Open {
    async fn record(&mut self, key: &str, value: String) -> BackendResult<bool> {
        self.witness.get_or_insert_with(|| key.into());
        let entry = Change { key: key.into(), expected: None, value, lifetime: self.memory };
        let recorded = self.transaction.session().execute(change::statement(&self.table, &[&entry])).await;
        recorded.map(|count| count > 0).map_err(|fault| self.table.error(fault))
    }

    async fn recall(&mut self, key: &str) -> BackendResult<Option<String>> {
        let select = Statement::new(format!("SELECT entry_value FROM {}_store WHERE entry_key = ?", self.table.name));
        let found = self.transaction.session().fetch(select.bind(key), |row| row.text(0)).await;
        found.map(|mut found| found.pop()).map_err(|fault| self.table.error(fault))
    }

    async fn is_intact(&mut self) -> BackendResult<bool> {
        if let Some(key) = self.witness.clone() {
            return Ok(self.recall(&key).await?.is_some());
        }
        // On MySQL, a savepoint outside a transaction is forgotten at once.
        for probe in ["SAVEPOINT msgq", "RELEASE SAVEPOINT msgq"] {
            if self.transaction.session().execute(Statement::new(probe)).await.is_err() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn commit(self: Box<Self>) -> BackendResult<()> {
        let Self { transaction, table, _turn, .. } = *self;
        transaction.commit().await.map_err(|fault| table.error(fault))
    }
}
