//! Encrypted connections, with a certificate for `localhost` from an authority of the test's own.

use crate::support::*;

on_backends!(classic: amqps_verifies_the_broker_and_shows_its_own_certificate);
on_backends!(redis: rediss_verifies_the_server);

const USUAL: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Commands that write `ca.pem`, `server.pem` and `server.key`.
fn certificates() -> [String; 2] {
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost";
    [
        format!("{request} -subj /CN=authority -keyout ca.key -out ca.pem"),
        format!("{request} -subj /CN=localhost {signed} -keyout server.key -out server.pem"),
    ]
}

/// Puts TLS in front of the app's server, and returns the DSN of `async` through it.
async fn behind_tls(app: &App, client_check: &str) -> (String, Process) {
    let run = |line: &str| {
        let mut command = app.command("/bin/sh", &["-c", &format!("exec {line}")]);
        command.env("PATH", std::env::var("PATH").unwrap());
        Process::spawn(command)
    };
    for line in certificates() {
        run(&line).finish().await.ok();
    }
    let (port, server) = (free_port(), app.backend.address());
    let listen = format!("OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert=server.pem,key=server.key,{client_check}");
    let socat = run(&format!("socat -d -d {listen} TCP:{server}"));
    app.ledger.until(|| socat.stderr().contains("listening on")).await;
    (app.backend.dsn("async").replacen("://", "s://", 1).replacen(server, &format!("localhost:{port}"), 1), socat)
}

/// A message passes through `dsn` only while the authority is known and the host is the certificate's.
async fn only_a_verified_server_is_used(app: &App, dsn: &str, trust: &str, system_authorities: &str) {
    let run = async |dsn: &str, authorities: &str, arguments: &[&str]| {
        app.write("messenger.yaml", format!("{{ transports: {{ async: '{dsn}' }}, routing: {{ Job: async }} }}"));
        let mut command = app.command(env!("CARGO_BIN_EXE_fixture"), arguments);
        command.env("SSL_CERT_FILE", authorities);
        Process::spawn(command).finish().await
    };
    let trusting = format!("{dsn}{trust}");

    for (dsn, authorities) in [(dsn, USUAL), (&trusting.replace("localhost", "127.0.0.1"), system_authorities)] {
        let refused = run(dsn, authorities, &["dispatch", "Job", r#"{"id":0}"#]).await;
        assert_has!(refused.stderr, "certificate");
        assert_ne!(refused.status, Some(0));
    }
    run(&trusting, system_authorities, &["dispatch", "Job", r#"{"id":1}"#]).await.ok();
    run(&trusting, system_authorities, &["consume", "async", "--stop-when-empty"]).await.ok();

    assert_eq!(app.ledger.ids("done"), [1]);
}

async fn amqps_verifies_the_broker_and_shows_its_own_certificate(backend: Backend) {
    let app = App::on(backend);
    let (dsn, _socat) = behind_tls(&app, "cafile=ca.pem").await;

    only_a_verified_server_is_used(&app, &format!("{dsn}&cert=server.pem&key=server.key"), "&cacert=ca.pem", USUAL)
        .await;
}

async fn rediss_verifies_the_server(backend: Backend) {
    let app = App::on(backend);
    let (dsn, _socat) = behind_tls(&app, "verify=0").await;

    only_a_verified_server_is_used(&app, &dsn, "", "ca.pem").await;
}

/// `<here>` in `flags` is the server's folder.
async fn a_database_is_verified(is_postgres: bool, flags: &str, mode: &str, authority: &str) {
    let mut node = sql_node::Node::start(is_postgres).await;
    for line in certificates() {
        node.run(&line).finish().await.ok();
    }
    let here = node.folder.path().display().to_string();
    node.flags = flags.replace("<here>", &here);
    node.restart().await;

    let dsn = format!("{}?{mode}", node.url().replace("127.0.0.1", "localhost"));
    only_a_verified_server_is_used(&App::with_file(""), &dsn, &format!("&{authority}={here}/ca.pem"), USUAL).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs"]
async fn postgres() {
    let flags = "--ssl=on --ssl_cert_file=<here>/server.pem --ssl_key_file=<here>/server.key";
    a_database_is_verified(true, flags, "sslmode=verify-full", "sslrootcert").await;
}

#[tokio::test]
#[ignore = "needs MariaDB's programs"]
async fn mysql() {
    let flags = "--ssl-cert=<here>/server.pem --ssl-key=<here>/server.key";
    a_database_is_verified(false, flags, "ssl-mode=verify_identity", "ssl-ca").await;
}
