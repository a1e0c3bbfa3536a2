import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Path;
import java.util.List;

/** Takes pairs of a URL and a file, POSTs each with Content-Length and then chunked, and prints the responses. */
class PostFile {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int index = 0; index < arguments.length; index += 2) {
            var fixedLengthBody = BodyPublishers.ofFile(Path.of(arguments[index + 1]));
            for (var body : List.of(fixedLengthBody, BodyPublishers.fromPublisher(fixedLengthBody))) {
                var request = HttpRequest.newBuilder(URI.create(arguments[index])).POST(body).build();
                System.out.println(client.send(request, BodyHandlers.ofString()).body());
            }
        }
    }
}
