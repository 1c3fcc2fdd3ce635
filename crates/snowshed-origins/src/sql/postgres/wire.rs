//! A socket to PostgreSQL that carries `postgres-protocol` messages: TLS, signing in and cancelling.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::Server;
use crate::Error;
use crate::error::{Fault, bail};
use crate::sql::Terms;
use crate::tls::Mode;

/// Room for a value of the largest size, in its widest text form.
const MAX_MESSAGE_BYTES: i32 = 64 << 20;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

pub(super) struct Wire {
    stream: Box<dyn Stream>,
    input: BytesMut,
    /// Messages that the next `send` writes.
    pub(super) output: BytesMut,
    pub(super) backend: Backend,
    /// A statement that goes first in each transaction. Settings that are made this way reach
    /// whichever session a pooler picks, and are left in none.
    preamble: BytesMut,
    terms: Option<Terms>,
    stage: Stage,
    pub(super) session: Option<Arc<str>>,
    /// The `statement_timeout` that the session came with.
    own_time_limit: u32,
}

/// How far the server's answers have come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It waits for a transaction.
    Ready,
    Preamble,
    Other,
}

/// The server process behind a connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Backend {
    /// Its place among the URL's hosts.
    host: usize,
    /// A host name can stand for several servers, and a cancel must reach this one.
    address: Option<SocketAddr>,
    process: i32,
    secret: i32,
}

impl Backend {
    pub(super) async fn reconnect(self, server: &Server) -> Result<Wire, Error> {
        Wire::open(server, self.host, self.address).await
    }

    pub(super) async fn cancel(self, server: Arc<Server>) -> Result<(), Error> {
        let mut wire = self.reconnect(&server).await?;
        frontend::cancel_request(self.process, self.secret, &mut wire.output);
        wire.send().await?;
        // The server hangs up, without a word, once it has acted.
        let _ = wire.stream.read_u8().await;
        Ok(())
    }
}

impl Wire {
    pub(super) async fn open(
        server: &Server,
        host: usize,
        address: Option<SocketAddr>,
    ) -> Result<Self, Error> {
        let wire = |stream, address| Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            backend: Backend { host, address, ..Backend::default() },
            preamble: BytesMut::new(),
            terms: None,
            stage: Stage::Other,
            session: None,
            own_time_limit: 0,
        };
        let (host, port) = (&*server.hosts.list[host].name, server.hosts.list[host].port);
        #[cfg(unix)]
        if host.starts_with('/') {
            let socket = tokio::net::UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await;
            return Ok(wire(Box::new(socket.map_err(Error::new)?), None));
        }
        let connect = || async move {
            let tcp = match address {
                Some(address) => TcpStream::connect(address).await,
                None => TcpStream::connect((host, port)).await,
            };
            let tcp = tcp.map_err(Error::new)?;
            tcp.set_nodelay(true)?;
            Ok::<_, Error>((Some(tcp.peer_addr()?), tcp))
        };
        let (address, mut tcp) = connect().await?;
        if server.tls.mode == Mode::Disable {
            return Ok(wire(Box::new(tcp), address));
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        tcp.write_all(&request).await?;
        let optional = server.tls.mode == Mode::Prefer;
        match tcp.read_u8().await? {
            b'S' => {}
            b'N' if optional => return Ok(wire(Box::new(tcp), address)),
            b'N' => bail!("the server doesn't offer TLS, which the URL asks for"),
            _ => bail!("the server doesn't answer as PostgreSQL does"),
        }
        match secure(server, host, tcp).await {
            Ok(tls) => Ok(wire(tls, address)),
            // As libpq does, when the two sides can't agree on TLS.
            Err(error) if optional => {
                server.tls.warn_of_plaintext(host, &error);
                connect().await.map(|(address, tcp)| wire(Box::new(tcp), address))
            }
            Err(error) => Err(error),
        }
    }

    pub(super) async fn sign_in(
        &mut self,
        server: &Server,
        extra: &[(&str, &str)],
    ) -> Result<(), Error> {
        let parameters = server.startup.iter().map(|(name, value)| (*name, &**value));
        frontend::startup_message(parameters.chain(extra.iter().copied()), &mut self.output)?;
        let user = server.startup_value("user");
        let password = || match &server.password {
            Some(password) => Ok(password.as_bytes()),
            None => {
                bail!("the server asks for a password, and neither the URL nor PGPASSWORD has one")
            }
        };
        let mut scram = None;
        loop {
            self.send().await?;
            match (self.receive().await?, scram.take()) {
                (Message::AuthenticationCleartextPassword, None) => {
                    frontend::password_message(password()?, &mut self.output)?;
                }
                (Message::AuthenticationMd5Password(body), None) => {
                    let hash = md5_hash(user.as_bytes(), password()?, body.salt());
                    frontend::password_message(hash.as_bytes(), &mut self.output)?;
                }
                (Message::AuthenticationSasl(_), None) => {
                    let started =
                        sasl::ScramSha256::new(password()?, sasl::ChannelBinding::unsupported());
                    frontend::sasl_initial_response(
                        sasl::SCRAM_SHA_256,
                        started.message(),
                        &mut self.output,
                    )?;
                    scram = Some(started);
                }
                (Message::AuthenticationSaslContinue(body), Some(mut started)) => {
                    // It hashes as often as the server asks. On this thread that could cost the node its leases.
                    let hash = move || started.update(body.data()).map(|()| started);
                    let hashed = tokio::task::spawn_blocking(hash).await.map_err(Error::new)??;
                    frontend::sasl_response(hashed.message(), &mut self.output)?;
                    scram = Some(hashed);
                }
                (Message::AuthenticationSaslFinal(body), Some(mut started)) => {
                    started.finish(body.data())?;
                }
                (Message::AuthenticationOk, None) => {}
                (Message::BackendKeyData(body), None) => {
                    (self.backend.process, self.backend.secret) =
                        (body.process_id(), body.secret_key());
                }
                (Message::ReadyForQuery(_), None) => return Ok(()),
                (Message::ErrorResponse(body), _) => return Err(server_error(&body)),
                _ => bail!(
                    "the server asks for a way to sign in other than a password or a certificate"
                ),
            }
        }
    }

    /// Takes note of the session's name and time limit. A pooler gives its clients a process number
    /// that no session has.
    pub(super) fn note_session(&mut self, about: &[String]) {
        if let [name, time_limit] = about {
            let is_own = name.starts_with(&format!("{} ", self.backend.process));
            self.session = is_own.then(|| name.as_str().into());
            self.own_time_limit = time_limit.parse().unwrap_or(0);
        }
    }

    pub(super) fn set_for_each_transaction(
        &mut self,
        server: &Server,
        terms: Terms,
    ) -> Result<(), Error> {
        if self.terms.replace(terms) == Some(terms) {
            return Ok(());
        }
        self.preamble.clear();
        let limit = terms.time_limit(self.own_time_limit);
        let settings = [
            ("statement_timeout", (limit != self.own_time_limit).then(|| format!("'{limit}'"))),
            ("search_path", server.search_path.as_deref().map(escape_literal)),
            ("row_security", terms.refuses_row_security.then(|| "'off'".into())),
        ];
        let set =
            |(name, value): (_, Option<_>)| Some(format!("set_config('{name}', {}, true)", value?));
        let calls: Vec<_> = settings.into_iter().filter_map(set).collect();
        if calls.is_empty() {
            return Ok(());
        }
        let sql = format!("SELECT {}", calls.join(", "));
        frontend::parse("", &sql, [], &mut self.preamble)?;
        let no_value = |(), _: &mut BytesMut| Ok(postgres_protocol::IsNull::Yes);
        frontend::bind("", "", [], [], no_value, [], &mut self.preamble)
            .map_err(|_| Error::new("the URL's settings are too long"))?;
        Ok(frontend::execute("", 0, &mut self.preamble)?)
    }

    pub(super) async fn send(&mut self) -> Result<(), Error> {
        if self.stage == Stage::Ready && !self.preamble.is_empty() {
            self.stage = Stage::Preamble;
            let queued = self.output.split();
            self.output.extend_from_slice(&self.preamble);
            self.output.extend_from_slice(&queued);
        }
        self.stream.write_all_buf(&mut self.output).await?;
        Ok(self.stream.flush().await?)
    }

    /// The next message that answers something.
    pub(super) async fn receive(&mut self) -> Result<Message, Error> {
        loop {
            self.header()?;
            match Message::parse(&mut self.input)? {
                Some(
                    Message::NoticeResponse(_)
                    | Message::NotificationResponse(_)
                    | Message::ParameterStatus(_),
                ) => {}
                Some(Message::CommandComplete(_)) if self.stage == Stage::Preamble => {
                    self.stage = Stage::Other;
                }
                Some(Message::ParseComplete | Message::BindComplete | Message::DataRow(_))
                    if self.stage == Stage::Preamble => {}
                Some(message) => {
                    let is_ready = matches!(message, Message::ReadyForQuery(_));
                    self.stage = if is_ready { Stage::Ready } else { Stage::Other };
                    return Ok(message);
                }
                None => self.fill().await?,
            }
        }
    }

    /// The next piece of a replication stream, if all of it has arrived.
    pub(super) fn take_copy_data(&mut self) -> Result<Option<BytesMut>, Error> {
        while let Some(header) = self.header()? {
            let length = header.len() as usize + 1;
            if self.input.len() < length {
                break;
            }
            let mut frame = self.input.split_to(length);
            match header.tag() {
                b'd' => return Ok(Some(frame.split_off(5))),
                // The stream's start, which `postgres-protocol` can't parse, and remarks.
                b'W' | b'N' | b'S' => {}
                _ => {
                    return Err(match Message::parse(&mut frame)? {
                        Some(Message::ErrorResponse(body)) => server_error(&body),
                        _ => Error::lost("the server ended the stream"),
                    });
                }
            }
        }
        Ok(None)
    }

    /// Waits for more bytes. Dropping the future loses none.
    pub(super) async fn fill(&mut self) -> Result<(), Error> {
        self.input.reserve(32 << 10);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(Error::lost("the server closed it")),
            _ => Ok(()),
        }
    }

    fn header(&self) -> Result<Option<Header>, Error> {
        match Header::parse(&self.input)? {
            Some(header) if header.len() > MAX_MESSAGE_BYTES => Err(Error::with_fault(
                Fault::Key,
                "the server sent a row or message larger than 64 MiB",
            )),
            header => Ok(header),
        }
    }
}

async fn secure(server: &Server, host: &str, tcp: TcpStream) -> Result<Box<dyn Stream>, Error> {
    let name = ServerName::try_from(host.to_owned()).map_err(Error::new)?;
    let connector = TlsConnector::from(Arc::new(server.tls.client_config()?));
    Ok(Box::new(connector.connect(name, tcp).await?))
}

impl Drop for Wire {
    /// Says goodbye if that needs no waiting, which keeps a complaint out of the server's log.
    fn drop(&mut self) {
        let is_signed_in = self.backend.process != 0;
        if !is_signed_in {
            return;
        }
        self.output.clear();
        self.preamble.clear();
        frontend::terminate(&mut self.output);
        let _ = futures_util::FutureExt::now_or_never(self.send());
    }
}

pub(super) fn server_error(body: &ErrorResponseBody) -> Error {
    let field = |wanted: u8| {
        let found = body.fields().find(|field| Ok(field.type_() == wanted)).ok().flatten();
        found
            .map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned())
            .unwrap_or_default()
    };
    let code = field(b'C');
    let fault = match () {
        () if field(b'S') == "FATAL" || field(b'V') == "FATAL" => Fault::Lost,
        () if code == "22P05" => Fault::Character,
        // What a row or a function can cause: too many rows, a bad value, a raised exception.
        () if ["21", "22", "23", "38", "P0"].iter().any(|class| code.starts_with(class)) => {
            Fault::Key
        }
        // A missing privilege is in class 42 too, but says nothing about the statement.
        () if code.starts_with("42") && code != "42501" || code == "0A000" => Fault::Invalid,
        () => Fault::Final,
    };
    Error::with_fault(fault, format_args!("{} (SQLSTATE {code})", field(b'M')))
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::lost(error)
    }
}
