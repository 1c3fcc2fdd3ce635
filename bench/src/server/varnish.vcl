vcl 4.1;

backend origin {
    .host = "127.0.0.1";
    .port = "ORIGIN_PORT";
}

sub vcl_backend_fetch {
    set bereq.url = regsub(bereq.url, "^/v1/item/", "/rows/");
}

sub vcl_backend_response {
    set beresp.ttl = 5m;
}
