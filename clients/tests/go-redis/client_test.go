// go-redis, against the shop that crates/snowshed-cli/tests/cli/clients.rs serves.
package client

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func row(id int) string {
	return fmt.Sprintf(`{"id":%d,"name":"Größe %d"}`, id, id)
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

func fails(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Fatalf("got %v, want an error with %s", err, cause)
	}
}

func TestRESP2(t *testing.T) { check(t, 2) }
func TestRESP3(t *testing.T) { check(t, 3) }

func check(t *testing.T, protocol int) {
	ctx := context.Background()
	options, err := redis.ParseURL(os.Getenv("SNOWSHED_RESP"))
	equal(t, err, nil)
	options.Protocol, options.ClientName, options.ReadTimeout = protocol, "checkout", time.Minute
	cache := redis.NewClient(options)
	defer cache.Close()

	info, err := cache.Do(ctx, "CLIENT", "INFO").Text()
	equal(t, err, nil)
	equal(t, strings.Contains(info, fmt.Sprintf("resp=%d", protocol)), true)
	equal(t, cache.Get(ctx, "product:1").Val(), row(1))
	equal(t, cache.Get(ctx, "product:0").Err(), redis.Nil)
	equal(t, cache.MGet(ctx, "product:2", "product:0").Val(), []any{row(2), nil})
	equal(t, cache.Exists(ctx, "product:1", "product:0").Val(), int64(1))
	fails(t, cache.Set(ctx, "product:1", "{}", 0).Err(), "DEL")
	fails(t, cache.Get(ctx, "product:13").Err(), "ORIGIN")

	for _, batch := range []redis.Pipeliner{cache.Pipeline(), cache.TxPipeline()} {
		deleted := batch.Del(ctx, "product:100")
		var reads []*redis.StringCmd
		for id := 100; id < 600; id++ {
			reads = append(reads, batch.Get(ctx, fmt.Sprint("product:", id)))
		}
		_, err := batch.Exec(ctx)
		equal(t, err, nil)
		equal(t, deleted.Val(), int64(1))
		for index, read := range reads {
			equal(t, read.Val(), row(100+index))
		}
	}

	page := fmt.Sprint("page:go", protocol)
	claim, err := cache.Do(ctx, "SHED.CLAIM", page).StringSlice()
	equal(t, err, nil)
	equal(t, claim[0], "load")
	equal(t, cache.Do(ctx, "SHED.FILL", claim[1], "<h1>").Val(), int64(1))
	equal(t, cache.Do(ctx, "SHED.CLAIM", page).Val(), []any{"hit", "<h1>"})
}
