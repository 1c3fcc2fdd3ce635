//! A counting origin that other processes can reach.

use percent_encoding::percent_decode_str;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::CountingOrigin;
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
        let (port, served) = (Port::claim(), table.clone());
        Self {
            table,
            _listener: Listener::open(port.number, move |stream| serve(stream, served.clone())),
            port,
        }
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

async fn serve(mut stream: TcpStream, table: CountingOrigin) -> std::io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader).lines();
    while let Some(request) = lines.next_line().await? {
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        let (status, body) = answer(request.split(' ').nth(1).unwrap_or_default(), &table).await;
        writer
            .write_all(
                format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                    .as_bytes(),
            )
            .await?;
    }
    Ok(())
}

async fn answer(path: &str, table: &CountingOrigin) -> (&'static str, String) {
    if path == "/keys" {
        return ("200 OK", table.keys().into_iter().map(|key| key + "\n").collect());
    }
    // Not 404, which would pass a wrong URL off as an absent row.
    let Some(key) = path.strip_prefix("/rows/") else { return ("400 Bad Request", String::new()) };
    match table.load(percent_decode_str(key).decode_utf8_lossy()).await {
        Ok(Some(value)) => ("200 OK", value),
        Ok(None) => ("404 Not Found", String::new()),
        Err(error) => ("500 Internal Server Error", error.to_string()),
    }
}
