//! A counting origin that other processes can reach.

use percent_encoding::percent_decode_str;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::CountingOrigin;
use crate::history::{Action, History};
use crate::listener::Listener;
use crate::port::Port;

/// A [`CountingOrigin`], to which it dereferences, behind HTTP/1.1 on loopback.
///
/// `GET /rows/KEY` gives the value, 404 if there is none, or 500 while failing. `GET /keys` gives one key a line.
/// As with a database, a load runs to its end even if its client has gone.
pub struct HttpOrigin {
    table: CountingOrigin,
    _listener: Listener,
    port: Port,
}

impl HttpOrigin {
    /// Serves an empty table.
    pub fn start() -> Self {
        Self::serving(CountingOrigin::new())
    }

    /// Serves `table`.
    pub fn serving(table: CountingOrigin) -> Self {
        Self::open(Service { table, witness: None })
    }

    /// Serves `table`, whose keys are numbers, to one node, and records each load as that node's call.
    pub fn recording(table: CountingOrigin, history: History, node: usize) -> Self {
        Self::open(Service { table, witness: Some((history, node)) })
    }

    fn open(service: Service) -> Self {
        let (port, table) = (Port::claim(), service.table.clone());
        let listener = Listener::open(port.number, move |stream| serve(stream, service.clone()));
        Self { table, _listener: listener, port }
    }

    /// `http://127.0.0.1:PORT`, with no slash at the end.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port())
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }
}

impl std::ops::Deref for HttpOrigin {
    type Target = CountingOrigin;

    fn deref(&self) -> &CountingOrigin {
        &self.table
    }
}

#[derive(Clone)]
struct Service {
    table: CountingOrigin,
    witness: Option<(History, usize)>,
}

async fn serve(mut stream: TcpStream, service: Service) -> std::io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader).lines();
    while let Some(request) = lines.next_line().await? {
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        let (status, body) = answer(request.split(' ').nth(1).unwrap_or_default(), &service).await;
        writer
            .write_all(
                format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                    .as_bytes(),
            )
            .await?;
    }
    Ok(())
}

async fn answer(path: &str, Service { table, witness }: &Service) -> (&'static str, String) {
    if path == "/keys" {
        return ("200 OK", table.keys().into_iter().map(|key| key + "\n").collect());
    }
    // Not 404, which would pass a wrong URL off as an absent row.
    let Some(key) = path.strip_prefix("/rows/") else { return ("400 Bad Request", String::new()) };
    let key = key.split_once('?').map_or(key, |(key, _query)| key);
    let call = witness.as_ref().map(|(history, node)| {
        let keys = vec![key.parse().expect("a recorded key is a number")];
        history.begin(Action::Call { node: *node, keys, period: 0 })
    });
    let row = table.load(percent_decode_str(key).decode_utf8_lossy()).await;
    if let Some(call) = call.filter(|_| row.is_ok()) {
        call.succeed();
    }
    match row {
        Ok(Some(value)) => ("200 OK", value),
        Ok(None) => ("404 Not Found", String::new()),
        Err(error) => ("500 Internal Server Error", error.to_string()),
    }
}
